"""Watch a forward pass for the operations that use trainable parameters."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dpkfc.engine.checkpointing import Context, on_segments
from dpkfc.engine.experts import with_routing
from dpkfc.engine.layout import BatchAxis, Block
from dpkfc.engine.numerics import as_operand, precise, replaced
from dpkfc.engine.rows import EVERY
from dpkfc.engine.rules.table import (
    LAYER_RULES,
    REWRITES,
    RULES,
    Component,
    Direct,
    Product,
    Spread,
    View,
)
from dpkfc.engine.terms import Dense, Outer, Summed, Term
from dpkfc.engine.uses import Use, combine

# The n-th use of a parameter in a forward pass, or of a view that was taken at another site.
Site: TypeAlias = tuple["str | Site", int]
_DEEPEST = 16  # operations that a parameter is followed through
_AUTOCAST_INPUTS = {nn.functional.linear: 0, torch.conv1d: 0, torch.conv2d: 0, torch.addmm: 1}


@dataclass
class Call:
    """Describes one operation's use of some parameters. `use` takes the gradient of its output."""

    site: Site
    names: tuple[str, ...]
    use: Callable[[Tensor, BatchAxis], Use]
    reads: Tensor | None = None
    block: Block | None = None
    product: Product | None = None


@dataclass
class _Source:
    """A parameter, or a view of one. Holding `tensor` keeps its id from being reused."""

    tensor: Tensor
    name: str
    origin: str | Site
    pull: Callable[[Tensor], Term]
    is_parameter: bool = False
    depth: int = 0  # the operations without a rule that lie between it and its parameter


class Interceptor(TorchFunctionMode):
    """Turns operations into `Call`s by the rules. Subclasses decide what becomes of them.

    A use that no rule covers, or that a subclass declines, runs as usual. It then remains a path
    from the loss to the parameter in autograd's graph, which is how the engine finds it.

    The parameters named in `derived` are followed through any operation that does not meet the
    examples, as in x * (1 + w).
    """

    # Whether an embedding's output counts as a view of its table even once the call is accepted.
    follows_every_view = False

    def __init__(
        self, model: nn.Module, parameters: Mapping[str, Tensor], derived: Collection[str] = ()
    ) -> None:
        super().__init__()
        self._model, self._derived = model, derived
        self._sources = {
            id(p): _Source(p, name, name, Dense, True) for name, p in parameters.items()
        }
        self._counts: Counter[str | Site] = Counter()

    def accepts(self, call: Call) -> bool:
        """Tell whether to take this use over from autograd."""
        raise NotImplementedError

    def handle(self, call: Call, output: Tensor) -> Tensor:
        """Take the output of an accepted call, and return what the model goes on with."""
        raise NotImplementedError

    def is_shared(self, site: Site, output: Tensor) -> bool:
        """Tell whether all examples share this result of an operation on a `derived` parameter."""
        return False

    def segment(self, frame: Any, dropping: Context) -> Context:
        """Return the context that a checkpointed segment runs in.

        This one keeps its activations.
        """
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Intercept torch's operations, and the layers with a user's rule, inside this block."""
        with contextlib.ExitStack() as stack:
            for layer in self._model.modules() if LAYER_RULES else ():
                if type(layer) in LAYER_RULES:
                    stack.enter_context(self._watching_layer(layer))
            stack.enter_context(with_routing(self._model, self._multiply))
            stack.enter_context(on_segments(self.segment))
            stack.enter_context(self)
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        output = self._by_rule(func, args, kwargs)
        if self._derived and isinstance(output, Tensor) and torch.is_grad_enabled():
            self._derive(func, args, kwargs, output)
        return output

    def _by_rule(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        relevant = (func in RULES or func in REWRITES) and torch.is_grad_enabled()
        # A recurrent layer's weights come as a list.
        operands = (y for x in (*args, *kwargs.values()) for y in (x if type(x) is list else [x]))
        if not (relevant and any(id(x) in self._sources for x in operands)):
            return func(*args, **kwargs)
        if func in REWRITES:
            with self:
                result = REWRITES[func](*args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result

        args = self._cast_once(func, args)
        parts = RULES[func](*args, **kwargs)
        found = [pair for part in parts if (pair := self._call(part))]
        accepted = [(call, operands) for call, operands in found if self.accepts(call)]
        taken = {id(operand) for _, operands in accepted for operand in operands}
        output = func(
            *(x.detach() if id(x) in taken else x for x in args),
            **{key: x.detach() if id(x) in taken else x for key, x in kwargs.items()},
        )
        for call, _ in accepted:
            output = self.handle(call, output)
        for part in parts:
            if isinstance(part, View):
                self._follow(part, output, attached=id(part.operand) not in taken)
        return output

    def _cast_once(self, func: Any, args: Sequence[Any]) -> Sequence[Any]:
        """Cast a product's input as autocast would, so that the rule holds that copy."""
        place = _AUTOCAST_INPUTS.get(func, len(args))
        if place >= len(args) or id(x := args[place]) in self._sources or x.dtype != torch.float32:
            return args
        if not (
            torch.amp.is_autocast_available(kind := x.device.type)
            and torch.is_autocast_enabled(kind)
        ):
            return args
        return (*args[:place], x.to(torch.get_autocast_dtype(kind)), *args[place + 1 :])

    def _derive(self, func: Any, args: Sequence[Any], kwargs: Any, output: Tensor) -> None:
        """Make an operation's result a source, if it comes from one parameter and constants."""
        if not any(id(x) in self._sources for x in (*args, *kwargs.values())):
            return
        tensors = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        sources = [self._sources[identity] for identity in tensors if identity in self._sources]
        site, *_ = [self._next_site((source.origin, -1)) for source in sources]
        name, depth = sources[0].name, 1 + max(source.depth for source in sources)
        is_new = id(output) not in self._sources and id(output) not in tensors
        is_own = name in self._derived and all(source.name == name for source in sources)
        if not (is_new and is_own and depth <= _DEEPEST and self.is_shared(site, output)):
            return
        if self.follows_every_view or sum(x.requires_grad for x in tensors.values()) == len(
            sources
        ):
            pull = partial(
                _pull_through, partial(_with_operands, func, args, kwargs, sources), sources
            )
            self._sources[id(output)] = _Source(output, name, site, pull, depth=depth)

    def _multiply(
        self, weight: Tensor, apply: Callable[[Tensor], Tensor], term: Callable[..., Term]
    ) -> Tensor:
        """Take over one product of a mixture of experts."""
        found = self._call(Direct(weight, term)) if torch.is_grad_enabled() else None
        if found and self.accepts(found[0]):
            return self.handle(found[0], apply(weight.detach()))
        return apply(weight)

    def _next_site(self, origin: str | Site) -> Site:
        self._counts[origin] += 1
        return origin, self._counts[origin]

    def _name(self, operand: Tensor | None) -> str | None:
        source = self._sources.get(id(operand))
        return source.name if source and source.is_parameter else None

    def _call(self, part: Component) -> tuple[Call, list[Any]] | None:
        """The call that a part describes, and the operands that it would take from autograd."""
        if isinstance(part, Product):
            return self._product_call(part)
        source = self._sources.get(id(part.operand))
        if source is None or isinstance(part, View):
            return None
        if isinstance(part, Direct) and not source.is_parameter:
            return None
        use = partial(_single_use, part, source)
        return Call(self._next_site(source.origin), (source.name,), use, part.reads), [part.operand]

    def _product_call(self, part: Product) -> tuple[Call, list[Any]] | None:
        weight, bias = self._name(part.weight), self._name(part.bias)
        if weight is not None:
            block = Block(weight, bias, part.form)
            use = partial(_block_use, part, block)
            call = Call(self._next_site(weight), block.names, use, part.input, block, part)
            return call, [part.weight, part.bias] if bias else [part.weight]
        if (source := self._sources.get(id(part.weight))) and source.name in self._derived:
            use = partial(_derived_use, part, source, bias)
            names = (source.name, bias) if bias else (source.name,)
            call = Call(self._next_site(source.origin), names, use, part.input)
            return call, [part.weight, part.bias] if bias else [part.weight]
        if bias is not None:
            use = partial(_bias_use, part.outputs, bias)  # does not keep the input alive
            return Call(self._next_site(bias), (bias,), use), [part.bias]
        return None

    def _follow(self, view: View, output: Tensor, attached: bool) -> None:
        source = self._sources.get(id(view.operand))
        if source is None or id(output) in self._sources:
            return
        origin = self._next_site((source.origin, 0))
        if not (attached or self.follows_every_view):
            return

        def pull(d: Tensor) -> Term:
            pulled = view.pull(d)
            if isinstance(pulled, Tensor):
                return source.pull(pulled)
            return pulled if source.is_parameter else source.pull(pulled.dense())

        self._sources[id(output)] = _Source(output, source.name, origin, pull, depth=source.depth)

    @contextlib.contextmanager
    def _watching_layer(self, layer: nn.Module) -> Iterator[None]:
        """Apply a user's rule, by standing in for the layer's `forward`."""
        own = dict(layer.named_parameters(recurse=False))
        names = {local: name for local, p in own.items() if (name := self._name(p))}
        forward = layer.forward

        def watched(*args: Any, **kwargs: Any) -> Any:
            def use(d: Tensor, batch: BatchAxis) -> Use:
                gradients = LAYER_RULES[type(layer)](layer, d, *args, **kwargs)
                return Use(
                    {name: Dense(precise(gradients[local])) for local, name in names.items()}
                )

            if not (names and torch.is_grad_enabled()):
                return forward(*args, **kwargs)
            all_names = tuple(names.values())
            call = Call(self._next_site(all_names[0]), all_names, use)
            if not self.accepts(call):
                return forward(*args, **kwargs)
            stored: dict[str, Any] = layer._parameters
            stored.update({local: own[local].detach() for local in names})
            try:
                return self.handle(call, forward(*args, **kwargs))
            finally:
                stored.update(own)

        with replaced(layer, "forward", watched):
            yield


def _single_use(part: Direct | Spread, source: _Source, d: Tensor, batch: BatchAxis) -> Use:
    term = (
        part.term(d, batch) if isinstance(part, Direct) else source.pull(part.gradients(d, batch))
    )
    return Use({source.name: term})


def _outer(part: Product, d: Tensor, batch: BatchAxis) -> Outer:
    d = as_operand(d)
    a = part.input.detach().to(d.dtype)  # as autocast did
    return Outer(part.outputs(d, batch), part.inputs(a, batch), part.form)


def _block_use(part: Product, block: Block, d: Tensor, batch: BatchAxis) -> Use:
    outer = _outer(part, d, batch)
    terms: dict[str, Term] = {block.weight: outer}
    if block.bias is not None:
        terms[block.bias] = Summed(outer.outputs[EVERY])
    return Use(terms, block)


def _derived_use(
    part: Product, source: _Source, bias: str | None, d: Tensor, batch: BatchAxis
) -> Use:
    """A weight that is computed from a parameter has no factor, and its gradients are stored."""
    outer = _outer(part, d, batch)
    terms = {source.name: source.pull(Dense(outer.matrices(), part.form).dense())}
    return Use(terms | ({bias: Summed(outer.outputs[EVERY])} if bias else {}))


def _with_operands(
    func: Any, args: Any, kwargs: Any, sources: list[_Source], *operands: Tensor
) -> Tensor:
    values = {id(source.tensor): x for source, x in zip(sources, operands, strict=True)}
    args, kwargs = tree_map_only(Tensor, lambda x: values.get(id(x), x), (args, kwargs))
    return func(*args, **kwargs)


def _pull_through(operation: Callable[..., Tensor], sources: list[_Source], d: Tensor) -> Term:
    output, pull_back, *_ = torch.func.vjp(operation, *(x.tensor.detach() for x in sources))
    parts = zip(sources, torch.func.vmap(pull_back)(d.to(output)), strict=True)
    return combine([Use({"": source.pull(precise(part))}) for source, part in parts])[""]


def _bias_use(outputs: Callable[..., Any], name: str, d: Tensor, batch: BatchAxis) -> Use:
    return Use({name: Summed(outputs(d.detach(), batch)).compact()})


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor, receive: Any, saves: bool) -> Tensor:
        ctx.receivers = [receive]
        if saves:
            ctx.save_for_backward(anchor)
        return output.detach()  # not a view, so the model may go on to change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.saved_tensors  # noqa: B018 (in a checkpointed segment, this recomputes it)
        if ctx.receivers:
            ctx.receivers.pop()(gradient)  # popping frees the activations that it holds
        return gradient, None, None, None


def tap(
    output: Tensor, anchor: Tensor, receive: Callable[[Tensor], None], saves: bool = False
) -> Tensor:
    """Return `output` unchanged, but send its gradient to `receive` on a backward pass.

    That pass must differentiate with respect to the leaf tensor `anchor`. With `saves`, a
    checkpointed segment around it is recomputed before `receive` is called.
    """
    return _Tap.apply(output, anchor, receive, saves)
