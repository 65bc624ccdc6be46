"""The mechanisms that `privacy=` names."""

from dpkfc.errors import UsageError
from dpkfc.experiment.config.builders import build
from dpkfc.experiment.config.schema import Config, Privacy
from dpkfc.privacy.banded import Banded
from dpkfc.privacy.mechanisms import POISSON, Bisr, Individual, Mechanism, Plrv, Shuffle, Tree
from dpkfc.privacy.single import Concentrated, Functional, InShares
from dpkfc.registry import mechanisms

_OF_MODELS = {
    "aim": Concentrated(),
    "convcnp": Functional(),
    "glm": InShares("The columns' means, and the gradients and Hessians of some Newton steps"),
    "marginals": InShares(
        "Each column's counts, how far pairs are related, and some pairs' counts"
    ),
}

mechanisms.register("gaussian")(lambda privacy: POISSON)
mechanisms.register("shuffle")(lambda privacy: Shuffle())
mechanisms.register("tree")(lambda privacy: Tree(privacy.honaker, privacy.k))
mechanisms.register("bisr")(lambda privacy: Bisr(16 if privacy.bands == "auto" else privacy.bands))
mechanisms.register("auto")(lambda privacy: Banded(privacy.bands))
mechanisms.register("banded")(lambda privacy: Banded(privacy.bands))
mechanisms.register("individual")(lambda privacy: Individual(privacy.share))


@mechanisms.register("plrv")
def plrv(privacy: Privacy) -> Mechanism:
    """Build PLRV-O noise of the shape `privacy.k`."""
    if privacy.k is None:
        raise UsageError("privacy=plrv needs privacy.k, such as 1000")
    return Plrv(privacy.k)


def build_mechanism(config: Config) -> Mechanism:
    """Build a config's mechanism."""
    privacy = config.privacy
    if own := _OF_MODELS.get(config.model.name):
        if (
            privacy.name not in ("auto", "gaussian")
            or privacy.sampling != "users"
            or config.has_sites
        ):
            raise UsageError(
                f"model={config.model.name} has a mechanism of its own. Leave privacy and sites "
                "out."
            )
        return own
    mechanism: Mechanism = build(config, mechanisms, privacy.name, privacy)
    if not isinstance(mechanism, Mechanism):
        raise UsageError(f"the builder of privacy={privacy.name} must return a dpkfc.Mechanism")
    if privacy.k is not None and mechanism.plrv_shape is None:
        raise UsageError(
            f"privacy.k asks for PLRV noise, which privacy={privacy.name} has no accounting for. "
            "Use privacy=plrv or privacy=tree."
        )
    return POISSON if privacy.name == "auto" and not _suits_bands(config) else mechanism


def _suits_bands(config: Config) -> bool:
    """Whether a network takes plain steps towards an epsilon. Other fits count on fresh noise."""
    is_own_fit = (
        config.has_sites or config.method.fedavg or config.model.name in ("posterior", "mixture")
    )
    # Adam divides by each step's noise, which bands raise, so a stated rate would be too low.
    is_rate_suited = config.lr == "auto" or config.privacy.bands != "auto"
    return (
        bool(config.epsilon)
        and config.optimizer.name in ("sgd", *("adam", "adamw") * is_rate_suited)
        and config.privacy.sampling == "users"
        and config.task.name not in ("benchmark", "analyze")
        and not (is_own_fit or config.is_convex)
    )
