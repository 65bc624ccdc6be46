"""An example's gradient is the same under any padding, chunking or batch mates."""

import copy

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import dpkfc
from dpkfc.engine import lengths
from dpkfc.engine.clipping import Clipping
from dpkfc.engine.one_pass import OnePassEngine
from dpkfc.evaluation.evaluator import Evaluator
from dpkfc.training import next_token
from dpkfc.training.next_token import NextTokenLoss
from dpkfc.training.objectives import NextToken
from tests.oracle import loop

SIZES = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = SIZES | {"intermediate_size": 16, "initializer_range": 0.3}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES)),
    "capped logits": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**LLAMA, head_dim=8, num_key_value_heads=2, final_logit_softcapping=1.0)
    ),
}


def plain_loss(outputs, targets):
    each = functional.cross_entropy(outputs.logits[:, :-1].mT, targets[:, 1:], reduction="none")
    return each.sum(1) / (targets[:, 1:] != -100).sum(1).clamp(min=1)


def texts(sizes, padded):
    ids, places = torch.randint(30, (len(sizes), padded)), torch.arange(padded)
    ends = torch.tensor(sizes)[:, None]
    targets = ids.where((places >= ends // 2) & (places < ends), -100)
    return {"input_ids": ids, "attention_mask": (places < ends).long()}, targets


@pytest.fixture(scope="module", params=[(x, y) for x in MODELS for y in ("lora", "all")], ids=str)
def engine(request):
    torch.manual_seed(0)
    model = MODELS[request.param[0]]().eval()
    dpkfc.set_trainable(model, request.param[1], lora_rank=2)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return OnePassEngine(model, NextTokenLoss())


@settings(max_examples=8)
@given(
    sizes=st.lists(st.integers(1, 30), min_size=1, max_size=6),
    padding=st.sampled_from([2, 9]),
    budget=st.sampled_from([1, 40, 1024]),
    logits=st.sampled_from([1, 100, 2**24]),
    has_users=st.booleans(),
)
def test_the_sum_and_the_norms_are_the_loops(engine, sizes, padding, budget, logits, has_users):
    inputs, targets = texts(sizes, max(sizes) + padding)
    users = torch.arange(len(sizes)) // 2 if has_users else None
    model = copy.deepcopy(engine.model)
    sums, norms, _ = loop(model, plain_loss, inputs, targets, clip=0.05, users=users)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lengths, "_CPU_TOKENS", budget)
        patch.setattr(next_token, "_CPU_LOGITS", logits)
        counts = users.bincount() if has_users else None
        found = engine.clipped_sum([(inputs, targets)], Clipping(0.05), sizes=counts)
    torch.testing.assert_close(found.norms.double(), norms, rtol=1e-3, atol=1e-9)
    for name, expected in sums.items():
        torch.testing.assert_close(found.gradients[name].double(), expected, rtol=1e-3, atol=1e-5)
    assert len(engine._setups) == 1  # one check serves every length


def test_an_evaluation_is_that_of_whole_logits(engine):
    inputs, targets = texts([3, 30, 9, 17], 32)
    outputs = engine.model(**inputs)
    evaluator = Evaluator(NextToken(30), 8)
    hits, losses, _ = evaluator.outputs(engine.model, lambda _: (inputs, targets), torch.arange(4))
    torch.testing.assert_close(losses, plain_loss(outputs, targets).detach())
    assert hits.equal((outputs.logits[:, :-1].argmax(2) == targets[:, 1:]).sum(1))


@given(
    sizes=st.lists(st.integers(2, 400), min_size=1, max_size=40), most=st.sampled_from([None, 3])
)
def test_parts_hold_each_row_once_and_fit_the_budget(sizes, most):
    model, batch = MODELS["llama"](), texts(sizes, 400)
    parts = [*lengths.by_length(model, NextTokenLoss(most), *batch)]
    assert sorted(row for rows, *_ in parts for row in rows) == [*range(len(sizes))]
    for rows, _, targets in parts:
        assert targets.shape == (len(rows), max(sizes[row] for row in rows))
        assert targets.numel() <= 1024
        assert len(rows) <= (most or 40)


def test_lora_leaves_a_language_models_own_head_frozen():
    dpkfc.set_trainable(model := MODELS["llama"](), "lora")
    assert all("lora_" in name for name, p in model.named_parameters() if p.requires_grad)


def test_aligned_adapters_span_the_leading_directions_and_change_no_output(llama):
    model = hf.AutoModelForCausalLM.from_pretrained(llama)
    dpkfc.set_trainable(model, "lora", lora_rank=2)
    ids, read = torch.arange(5, 15)[None], []
    down = next(x for name, x in model.named_modules() if name.endswith("up_proj.lora_A.default"))
    before = model(ids).logits
    with down.register_forward_pre_hook(lambda _, x: read.append(x[0][:, 1:].flatten(0, 1))):
        dpkfc.align_adapters(model)
    assert torch.equal(model(ids).logits, before)
    rows = torch.cat(read)
    leading = torch.linalg.svd(rows, full_matrices=False).Vh[:2]
    torch.testing.assert_close(down.weight @ leading.T @ leading, down.weight, atol=1e-3, rtol=0)
    assert down(rows).square().mean().item() == pytest.approx(9 * rows.square().mean().item(), 1e-3)
