"""Load from the Hugging Face hub or from a folder, and never run code that is found there."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from dpkfc.errors import UsageError
from dpkfc.extras import require

_T = TypeVar("_T")


def from_hub(kind: str, source: str, **options: Any) -> Any:
    """Load `source` with the transformers class that `kind` names, such as AutoModel."""
    transformers = require("transformers", "nlp")
    transformers.logging.set_verbosity_error()  # or it lists the pre-training head that it drops
    transformers.logging.disable_progress_bar()
    name = os.path.expanduser(source)  # noqa: PTH111 (a Path would rewrite a name)
    load = getattr(transformers, kind).from_pretrained
    return fetched_once(source, kind, lambda: load(name, trust_remote_code=False, **options))


def model_from_hub(kind: str, source: str, unused: str = "", **options: Any) -> Any:
    """Load a model as `from_hub` does, without the kernels that the hub has for it.

    Raise if any of its weights would stay random, other than those whose names begin with `unused`.
    """
    model, found = from_hub(kind, source, use_kernels=False, output_loading_info=True, **options)
    if lacking := sorted(x for x in found["missing_keys"] if not (unused and x.startswith(unused))):
        raise UsageError(
            f"{source} lacks {len(lacking)} of the {len(model.state_dict())} weights of a "
            f"{type(model).__name__}, such as {lacking[0]}. They would stay random. Name a model "
            "of that kind."
        )
    return model


def cached_revision(source: str, revision: str | None) -> str | None:
    """Find the commit that the hub's cache holds of a model. A folder has none."""
    from huggingface_hub import try_to_load_from_cache

    if os.path.isdir(os.path.expanduser(source)):  # noqa: PTH111, PTH112
        return None
    found = try_to_load_from_cache(source, "config.json", revision=revision)
    return Path(found).parent.name if isinstance(found, str) else None


def fetched_once(source: str, what: object, load: Callable[[], _T]) -> _T:
    """Call `load`, and keep it off the network if it has fetched `what` of `source` before.

    The hub's clients ask for updates first, and on a node without a network they wait long for the
    answer. That a repository is in their cache is not enough: it may lack this part's files.
    """
    if _mark(source, what).exists():
        with contextlib.suppress(Exception), _offline():  # the cache may have been cleared since
            return load()
    try:
        loaded = load()
    except UsageError:
        raise
    except Exception as error:  # the clients' errors share no base class
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise UsageError(
            f"{source} cannot be loaded ({reason}). Check the name, run once with access to "
            "huggingface.co, or give a folder that holds it."
        ) from error
    if not os.path.isdir(os.path.expanduser(source)):  # noqa: PTH111, PTH112
        with contextlib.suppress(OSError):  # a shared cache may be read-only
            (mark := _mark(source, what)).parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    return loaded


def _mark(source: str, what: object) -> Path:
    """It lies in the model's folder if there is one, so that it is deleted with the files."""
    from huggingface_hub import constants

    cache, name = Path(constants.HF_HUB_CACHE), hashlib.sha256(repr((source, what)).encode())
    home = cache / f"models--{source.replace('/', '--')}"
    return (home if os.path.isdir(home) else cache.parent / "dpkfc") / name.hexdigest()[:16]  # noqa: PTH112


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    from huggingface_hub import constants

    # datasets keeps a copy of the setting.
    homes = [constants, *filter(None, [sys.modules.get("datasets.config")])]
    with contextlib.ExitStack() as stack:
        for home in homes:
            stack.callback(setattr, home, "HF_HUB_OFFLINE", home.HF_HUB_OFFLINE)
            home.HF_HUB_OFFLINE = True  # type: ignore[attr-defined]
        yield
