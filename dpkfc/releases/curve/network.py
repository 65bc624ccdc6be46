"""DPConvCNP (Raisa et al., arXiv 2406.08569): a noisy encoding of a table, and its decoder.

Inputs lie in [-1, 1], and outcomes have a deviation of about 1. A task has `rows` rows and the
budget `mu`, from which its kernel's width, its clip and its split of the budget are learnt.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_POINTS, _WIDTH = {1: 48, 2: 16}, {1: 32, 2: 16}  # by the number of inputs
_REACH = 1.25  # of the grid
_STRENGTHS = (4.0, 4000.0)  # of mu x rows in training; the settings stop changing beyond
_JITTER = 1e-6  # it only adds noise


class Settings(NamedTuple):
    """Holds what a batch of tasks is encoded with. Each is [tasks]."""

    width: Tensor
    clip: Tensor
    density_noise: Tensor
    signal_noise: Tensor


class CurveNetwork(nn.Module):
    """Encodes rows on a grid under the functional mechanism, and decodes a mean and a deviation."""

    grid: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.inputs, width, conv = inputs, _WIDTH[inputs], (nn.Conv1d, nn.Conv2d)[inputs - 1]
        self.register_buffer("grid", torch.linspace(-_REACH, _REACH, _POINTS[inputs]), False)
        self.chooser = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 3))
        kernel, levels = (5, 3)[inputs - 1], 4 - inputs
        self.first = conv(5 + inputs, width, kernel, padding="same")
        self.down = nn.ModuleList(conv(width, width, kernel, 2, kernel // 2) for _ in range(levels))
        self.up = nn.ModuleList(
            conv(2 * width, width, kernel, padding="same") for _ in range(levels)
        )
        self.last = conv(width, 2, 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one encoding: the density and the signal, on the grid."""
        return 2, *[len(self.grid)] * self.inputs

    def settings(self, rows: Tensor, mu: Tensor) -> Settings:
        """Choose them so that 2 / density_noise^2 + 4 clip^2 / signal_noise^2 = mu^2."""
        strength = (mu * rows).clamp(*_STRENGTHS).log()[:, None].float() / 2 - 2.5
        width, clip, share = (self.chooser(strength) / 2).to(mu).unbind(1)
        clip, share = 1.5 * clip.exp(), 0.02 + 0.96 * share.sigmoid()
        noises = (2 / (1 - share)).sqrt() / mu, 2 * clip / (share.sqrt() * mu)
        return Settings(0.12 * self.inputs * width.exp(), clip, *noises)

    def sums(self, x: Tensor, y: Tensor, present: Tensor, settings: Settings) -> Tensor:
        """Sum the rows' kernels, plain and times their clipped outcomes: [tasks, *shape]."""
        clip = settings.clip[:, None]
        values = torch.stack([present, y.clamp(-clip, clip) * present], 1)  # [tasks, 2, rows]
        first, *other = self._kernels(x, settings.width).unbind(2)
        if not other:
            return values @ first
        return (values[..., None] * first[:, None]).mT @ other[0][:, None]

    def noise(self, normals: Tensor, settings: Settings) -> Tensor:
        """Turn standard normals into Gaussian processes that have the sums' own kernel."""
        points = self.grid.double()[None, :, None].expand(len(normals), -1, 1)
        kernel = self._kernels(points, settings.width.double())[:, :, 0]
        jitter = _JITTER * torch.eye(len(self.grid)).to(kernel)
        root = torch.linalg.cholesky(kernel + jitter).to(normals)
        if self.inputs == 1:
            shaped = normals @ root.mT
        else:
            shaped = root[:, None] @ normals @ root.mT[:, None]
        return shaped * self._each(torch.stack(settings[2:], 1))

    def forward(self, encoding: Tensor, rows: Tensor, settings: Settings, x: Tensor) -> Tensor:
        """Decode the mean and the deviation at `x`: [tasks, points, 2]."""
        usual = rows * (settings.width * math.sqrt(math.pi / 2)) ** self.inputs  # a uniform density
        density, signal = (encoding / self._each(usual[:, None])).unbind(1)
        noise = self._each((settings.density_noise / usual)[:, None])[:, 0]
        flat = [
            noise.clamp(2e-3, 10).log() / 3,
            self._each(usual[:, None]).clamp(max=200).log()[:, 0] / 3,
        ]
        places = torch.meshgrid(*[self.grid] * self.inputs, indexing="ij")
        ratio = signal / (density.clamp(min=0) + noise + 1e-3)
        channels = [density / (1 + noise), signal / (1 + noise), ratio, *flat, *places]
        stacked = torch.stack([channel.expand_as(signal) for channel in channels], 1)
        states = [functional.gelu(self.first(stacked))]
        for layer in self.down:
            states.append(functional.gelu(layer(states[-1])))
        state = states.pop()
        for layer in self.up:
            joined = torch.cat([functional.interpolate(state, scale_factor=2.0), states[-1]], 1)
            state = states.pop() + functional.gelu(layer(joined))
        spacing = (self.grid[1] - self.grid[0]).expand(len(x))
        first, *other = functional.normalize(self._kernels(x, spacing), 1, -1).unbind(2)
        on_grid = self.last(state)
        if other:
            found = ((first[:, None] @ on_grid) * other[0][:, None]).sum(3).mT
        else:
            found = first @ on_grid.mT
        return torch.stack([found[..., 0], 0.02 + functional.softplus(found[..., 1])], 2)

    def _kernels(self, x: Tensor, width: Tensor) -> Tensor:
        """[tasks, points, inputs] -> [tasks, points, inputs, grid]."""
        distances = (x[..., None] - self.grid.to(x)) / width[:, None, None, None]
        return (-distances.square() / 2).clamp(min=-60).exp()

    def _each(self, values: Tensor) -> Tensor:
        return values.view(*values.shape, *[1] * self.inputs)


class Prior(NamedTuple):
    """Holds the ranges from which simulated curves draw their settings, on a log scale."""

    lengthscale: tuple[float, float]
    noise: tuple[float, float]


_TASKS, _QUERIES, _WAVES, _MOST_ROWS = 16, 48, 24, 512


def simulated(inputs: int, rows: int, prior: Prior) -> tuple[Tensor, Tensor]:
    """Draw noisy curves from random waves, at inputs that are uniform or crowd to one side."""
    count = rows + _QUERIES
    is_varied = torch.rand(_TASKS, 1, 1) < 0.5
    skew = (0.6 * torch.randn(_TASKS, 1, inputs) * is_varied).exp()
    sides = torch.randn(_TASKS, 1, inputs).sign()
    x = sides * (2 * torch.rand(_TASKS, count, inputs) ** skew - 1)
    # Student's t with three degrees of freedom is the spectrum of a Matern-3/2 kernel.
    tails = torch.randn(_TASKS, 3, _WAVES).square().mean(1, keepdim=True).rsqrt()
    spectrum = torch.randn(_TASKS, inputs, _WAVES) * tails.where(is_varied, 1)
    frequencies = spectrum / _between(prior.lengthscale, _TASKS, inputs, 1)
    waves = (x @ frequencies + 2 * math.pi * torch.rand(_TASKS, 1, _WAVES)).cos()
    curves = (waves @ torch.randn(_TASKS, _WAVES, 1))[..., 0] * math.sqrt(2 / _WAVES)
    return x, curves + _between(prior.noise, _TASKS, 1) * torch.randn(_TASKS, count)


def meta_train(network: CurveNetwork, prior: Prior, steps: int) -> None:
    """Minimise the Gaussian loss on simulated curves, with the mechanism in the loop."""
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 5e-3, total_steps=max(steps, 10), pct_start=0.15
    )
    for _ in range(steps):
        rows = int(_between((16, _MOST_ROWS), 1))
        x, y = simulated(network.inputs, rows, prior)
        counts = torch.full((_TASKS,), float(rows))
        # Most budgets are usual ones. The others stand in for larger tables.
        mu = _between((0.12, 1.2), _TASKS).where(
            torch.rand(_TASKS) < 0.85, _between((1, 8), _TASKS)
        )
        settings = network.settings(counts, mu)
        sums = network.sums(x[:, :rows], y[:, :rows], torch.ones(_TASKS, rows), settings)
        encoding = sums + network.noise(torch.randn_like(sums), settings)
        mean, deviation = network(encoding, counts, settings, x[:, rows:]).unbind(2)
        optimizer.zero_grad()
        torch.autograd.backward(functional.gaussian_nll_loss(mean, y[:, rows:], deviation.square()))
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        rates.step()


def _between(ends: tuple[float, float], *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(*map(math.log, ends)).exp()
