"""The parts that a method's YAML file names: a probe source and a preconditioner."""

from dataclasses import asdict, replace

from dpkfc.data import Data
from dpkfc.data.public import OracleProbes, PublicProbes
from dpkfc.errors import UsageError
from dpkfc.experiment.config.builders import build
from dpkfc.experiment.config.schema import Config
from dpkfc.models.features import FeatureProbes, Features
from dpkfc.precondition.adadps import AdaDps
from dpkfc.precondition.base import Preconditioner
from dpkfc.precondition.fitted import UNFIT, FittedKfac
from dpkfc.precondition.kfac import Kfac
from dpkfc.precondition.private import PrivateKfac
from dpkfc.precondition.probes import PinkNoise, ProbeSource, RandomTokens, WhiteNoise, WithMasks
from dpkfc.registry import preconditioners, probes

_WRITING_PROBES = 64  # tokens. A causal model reads a short text as it reads the start of any.
_SHARED = {"probes", "refresh_epochs", "exponent", "damping", "damping_mode", "rescale", "repeat"}
_KRONECKER = _SHARED | {"side", "probe_loss", "rank", "trace_damping", "brake"}


@probes.register("pink")
def pink(config: Config, data: Data) -> ProbeSource:
    """Build pink-noise probes, or random tokens for text, or those that the data set brings."""
    kfac, pixels = config.kfac, data.pixels
    # Each octave has the same power, as in images, if that falls as f^-axes. Only these two models
    # tell that an array's axes are time or space.
    alpha = kfac.alpha * ((len(data.shape) - 1) / 2 if config.model.name in ("cnn", "unet") else 1)
    if kfac.brightness is None:
        return data.probes or _random_tokens(data, kfac.zipf) or PinkNoise(data.shape, alpha)
    if pixels is None:
        raise UsageError(f"kfac.brightness is for images, and {config.dataset.name} has none")
    black, white, mean = ((x - pixels.mean) / pixels.deviation for x in (0, 1, kfac.brightness))
    return PinkNoise(data.shape, alpha, kfac.contrast / pixels.deviation, mean, (black, white))


@probes.register("white")
def white(config: Config, data: Data) -> ProbeSource:
    """Build white-noise probes, or uniformly random tokens for text."""
    return _random_tokens(data, 0.0) or WhiteNoise(data.shape)


@probes.register("public")
def public(config: Config, data: Data) -> ProbeSource:
    """Build probes from the rows of the configured public data set."""
    if data.public is None:
        raise UsageError(
            "public probes need a run that reads public rows. Set method.probes=public."
        )
    return PublicProbes(data.public, data)


@probes.register("private")
def private(config: Config, data: Data) -> ProbeSource:
    """Build probes from the private rows, without noise, which voids the guarantee."""
    return OracleProbes(data)


@preconditioners.register("kfac")
def kfac(config: Config, source: ProbeSource) -> Preconditioner:
    """Build the Kronecker-factored preconditioner of DP-KFC."""
    return Kfac(source, **config.kfac.model_dump(include=_KRONECKER))


@preconditioners.register("fitted_kfac")
def fitted_kfac(config: Config, source: ProbeSource) -> Preconditioner:
    """Build DP-KFC from probes that a small part of the budget fits to the inputs."""
    if config.dataset.name == "csv":
        raise UsageError(UNFIT)
    source = source.source if isinstance(source, WithMasks) else source  # A needs no targets
    return FittedKfac(source, **config.kfac.model_dump(include=_KRONECKER))


@preconditioners.register("private_kfac")
def private_kfac(config: Config, source: ProbeSource) -> Preconditioner:
    """Build DP-KFC with an input factor that is corrected privately, for a part of the budget."""
    options = config.kfac.model_dump(include=_KRONECKER | {"directions", "private_damping"})
    if config.trainable == "head":  # its inputs never change, so one release is enough
        options["refresh_epochs"] = None
    return PrivateKfac(source, **options)


@preconditioners.register("diagonal")
def diagonal(config: Config, source: ProbeSource) -> Preconditioner:
    """Build the diagonal preconditioner of AdaDPS."""
    options = config.kfac.model_dump(include=_SHARED)
    options["damping"] = config.kfac.diagonal_damping or config.kfac.damping
    return AdaDps(source, **options)


def build_source(
    config: Config, name: str, data: Data, features: Features | None = None
) -> ProbeSource:
    """Build the probe source of this name, behind the frozen backbone if `features` is given."""
    source: ProbeSource = build(config, probes, name, config, data)
    if data.objective == "segmentation":
        source = WithMasks(source, data.classes)
    return source if features is None else FeatureProbes(source, features)


def build_preconditioner(
    config: Config, data: Data, features: Features | None = None
) -> Preconditioner | None:
    """Build the configured preconditioner with its probes, or None if the method has none."""
    method = config.method
    if method.preconditioner is None and not method.sources:
        return None
    if not (method.private and method.preconditioner and method.probes):
        raise UsageError(
            "method.preconditioner and method.probes go together, and need method.private=true"
        )
    source = build_source(config, method.probes, data, features)
    built: Preconditioner = build(config, preconditioners, method.preconditioner, config, source)
    if method.output_probes is None:
        return built
    if not isinstance(built, Kfac):
        raise UsageError("method.output_probes needs method.preconditioner=kfac")
    return replace(built, output_source=build_source(config, method.output_probes, data, features))


def _random_tokens(data: Data, zipf: float) -> RandomTokens | None:
    if not data.tokens:
        return None
    length = min(data.shape[0], _WRITING_PROBES) if data.tokens.next_token else data.shape[0]
    return RandomTokens(length=length, zipf=zipf, **asdict(data.tokens))
