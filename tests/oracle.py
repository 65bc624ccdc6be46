"""The slow, obvious way: one example at a time, with plain autograd, in float64 on the CPU."""

import copy

import torch
from torch.nn import functional

import dpkfc
from dpkfc.engine.batches import count_examples, forward, map_batch, take, to_device
from dpkfc.engine.devices import moved
from dpkfc.precondition.adadps import Diagonal
from dpkfc.precondition.factors import DenseFactor
from dpkfc.privacy.streams import Streams


def cross_entropy(outputs, targets):
    return functional.cross_entropy(getattr(outputs, "logits", outputs), targets, reduction="none")


def squared_error(outputs, targets):
    return (outputs - targets).square().flatten(1).sum(1)


def double(batch):
    return map_batch(lambda x: x.double() if x.is_floating_point() else x, batch)


def example_gradients(model, loss_fn, inputs, targets):
    model, cpu = copy.deepcopy(model).cpu().double(), torch.device("cpu")
    inputs, targets = to_device(inputs, cpu), to_device(targets, cpu)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for index in range(count_examples(inputs)):
        model.zero_grad()
        row = slice(index, index + 1)
        loss_fn(forward(model, double(take(inputs, row))), double(take(targets, row)))[0].backward()
        yield {
            name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone()
            for name, p in parameters.items()
        }


def matrix_of(factor):
    if isinstance(factor, DenseFactor):
        return factor.matrix.double()
    vectors = factor.vectors.double()
    return factor.scale * torch.eye(len(vectors)).double() + vectors * factor.offsets @ vectors.T


def precondition(gradients, transform):
    if isinstance(transform, Diagonal):
        gradients[transform.name] = gradients[transform.name] * transform.gains
        return
    block, form = transform.block, transform.block.form
    matrix = form.to_matrix(gradients[block.weight][None])[0]
    if block.bias:
        matrix = torch.cat([matrix, gradients[block.bias].view(form.groups, -1, 1)], dim=2)
    matrix = matrix @ matrix_of(transform.inputs)
    if transform.outputs:
        matrix = matrix_of(transform.outputs) @ matrix
    gradients[block.weight] = form.from_matrix(matrix[None, :, :, : form.inputs])[0]
    if block.bias:
        gradients[block.bias] = matrix[:, :, -1].flatten()


def transforms_of(preconditioner, model, loss_fn, limit=320):
    """The ones that `dpkfc.clipped_sum` uses by default."""
    if preconditioner is None:
        return []
    seed = Streams.create(0).seed("probes")
    state = preconditioner.estimate(model, loss_fn, seed, limit)
    return preconditioner.transforms(moved(state, torch.device("cpu")))


def loop(model, loss_fn, inputs, targets, clip=None, transforms=(), automatic=False, users=None):
    """Returns the clipped sum, the norms and the clip norm, by default one that clips half."""
    examples = list(example_gradients(model, loss_fn, inputs, targets))
    if users is not None:
        groups = [
            [e for e, x in zip(examples, users, strict=True) if x == u] for u in users.unique()
        ]
        examples = [
            {name: sum(e[name] for e in own) / len(own) for name in own[0]} for own in groups
        ]
    for gradients in examples:
        for transform in transforms:
            precondition(gradients, transform)
    norms = torch.stack([torch.cat([g.flatten() for g in e.values()]).norm() for e in examples])
    clip = clip or float(norms.median())
    weights = clip / (norms + 0.01) if automatic else (clip / norms).clamp(max=1)
    sums = {
        name: sum(w * e[name] for w, e in zip(weights, examples, strict=True))
        for name in examples[0]
    }
    return sums, norms, clip


def assert_matches_loop(model, loss_fn, inputs, targets, preconditioner=None, clip=None, **options):
    transforms = transforms_of(
        preconditioner, model, loss_fn, options.get("physical_batch_size", 320)
    )
    automatic = options.get("clipping") == "automatic"
    sums, norms, clip = loop(
        model, loss_fn, inputs, targets, clip, transforms, automatic, options.get("users")
    )
    result = dpkfc.clipped_sum(
        model, loss_fn, inputs, targets, clip=clip, preconditioner=preconditioner, **options
    )
    tolerance = 1e-9 if next(model.parameters()).dtype == torch.float64 else 2e-4
    torch.testing.assert_close(result.norms.cpu().double(), norms, rtol=tolerance, atol=1e-15)
    assert list(result.gradients) == list(sums)
    for name, expected in sums.items():
        error = (result.gradients[name].cpu() - expected).norm()
        assert error <= tolerance * (expected.norm() + 0.01 * clip), name


PRECONDITIONERS = {
    "none": lambda source: None,
    "kfac": lambda source: dpkfc.Kfac(source),
    "kfac_both_low_rank": lambda source: dpkfc.Kfac(source, side="both", rank=2),
    "adadps": lambda source: dpkfc.AdaDps(source),
}


def assert_matches_with(kind, model, loss_fn, inputs, targets, **options):
    """Any transform will do for this comparison, so the batch serves as its own probes."""
    preconditioner = PRECONDITIONERS[kind](dpkfc.PublicData(inputs, targets))
    assert_matches_loop(model, loss_fn, inputs, targets, preconditioner, **options)
