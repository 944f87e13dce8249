"""8-bit values, under the discretized logistic mixture of Salimans et al. (2017)."""

import math
from dataclasses import dataclass
from typing import Any

from array_api_compat import device

from ppl_vae.backends import Array, Backend
from ppl_vae.backends.density import Density
from ppl_vae.errors import require_count
from ppl_vae.likelihoods.base import Likelihood
from ppl_vae.nets.arithmetic import bounded, clipped, gumbel

WHITE = 255
MIDDLE = WHITE / 2
# ln(scale / MIDDLE) at a zero output, and its bounds: from a ninth of a level to many ranges.
LOG_SCALE_START, LOG_SCALE_RANGE = -2.0, (-7.0, 4.0)


def bin_log_prob(ppl: Backend, value: Array, loc: Array, log_scale: Array) -> Array:
    """ln(sigmoid(a) - sigmoid(b)) at the edges of a value's bin; the outer bins take the tails.

    It is computed as ln sigmoid(a) + ln sigmoid(-b) + ln(1 - e^(b - a)), in which nothing cancels.
    """
    xp, width = ppl.xp, ppl.xp.exp(-log_scale)
    center = (value - loc) * width
    below_top, above_bottom = (xp.astype(x, center.dtype) for x in (value < WHITE, value > 0))
    return (
        below_top * above_bottom * xp.log(-xp.expm1(-width))
        - below_top * ppl.nn.activation("softplus", -center - width / 2)
        - above_bottom * ppl.nn.activation("softplus", center - width / 2)
    )


class DiscretizedLogistic(Density):
    """sum_k softmax(logits)_k P(clip(round(loc_k + scale_k logistic noise), 0, 255) = y)

    The last axis of each parameter is the component. With `coupling`, an event is a pixel, and
    the axis before is its channel: green's loc moves with red, and blue's with both.
    """

    def __init__(
        self, ppl: Backend, logits: Array, loc: Array, log_scale: Array, coupling: Array = None
    ) -> None:
        self.ppl, self.loc, self.log_scale, self.coupling = ppl, loc, log_scale, coupling
        self.log_weights = ppl.nn.log_softmax(logits)
        self.batch_shape = tuple(logits.shape[:-1])
        self.event_shape = () if coupling is None else (3,)

    def support(self, constraints: Any) -> Any:
        return constraints.integer_interval(0, WHITE)

    def by_channel(self, value_at: Any) -> Array:
        """Each component's values, from `value_at(channel, loc, log_scale)`, red first."""
        if self.coupling is None:
            return value_at(None, self.loc, self.log_scale)
        values: list[Array] = []
        for channel, links in enumerate([(), (0,), (1, 2)]):
            loc = self.loc[..., channel, :]
            for link, earlier in zip(links, values, strict=True):
                loc = loc + self.coupling[..., link, :] * (earlier - MIDDLE)
            values.append(value_at(channel, loc, self.log_scale[..., channel, :]))
        return self.ppl.xp.stack(values, axis=-2)

    def log_prob(self, value: Array) -> Array:
        xp, terms = self.ppl.xp, [self.log_weights]
        value = xp.astype(value, self.loc.dtype)[..., None]

        def observed(channel: int | None, loc: Array, log_scale: Array) -> Array:
            own = value if channel is None else value[..., channel, :]
            terms.append(bin_log_prob(self.ppl, own, loc, log_scale))
            return own

        self.by_channel(observed)
        joint: Array = sum(terms[1:], terms[0])
        if joint.shape[-1] == 1:
            return joint[..., 0]
        top = self.ppl.stop_gradient(xp.max(joint, axis=-1))
        return top + xp.log(xp.sum(xp.exp(joint - top[..., None]), axis=-1))

    def draw(self, shape: tuple[int, ...]) -> Array:
        xp, components = self.ppl.xp, self.loc.shape[-1]

        def blank(last: int) -> Array:
            return xp.zeros((*shape, last), dtype=self.loc.dtype, device=device(self.loc))

        def drawn(_: int | None, loc: Array, log_scale: Array) -> Array:
            u = self.ppl.uniform(blank(1))
            value = loc + xp.exp(log_scale) * (xp.log(u) - xp.log1p(-u))
            return xp.round(clipped(xp, value, 0, WHITE))

        chosen = xp.argmax(self.log_weights + gumbel(self.ppl, blank(components)), axis=-1)
        chosen = chosen[..., None] if self.event_shape else chosen
        return self.ppl.nn.pick(self.by_channel(drawn), chosen)

    def mean(self) -> Array:
        """Before rounding; a channel's loc takes the means of the channels before it."""
        xp, nn = self.ppl.xp, self.ppl.nn

        def clipped_mean(_: int | None, loc: Array, log_scale: Array) -> Array:
            scale = xp.exp(log_scale)
            low, high = (nn.activation("softplus", x / scale) for x in (loc, loc - WHITE))
            return scale * (low - high)

        weights = xp.exp(self.log_weights)
        weights = weights[..., None, :] if self.event_shape else weights
        return xp.sum(weights * self.by_channel(clipped_mean), axis=-1)


@dataclass
class LogisticMixture(Likelihood, name="logistic_mixture"):
    """Whole numbers from 0 to 255, under a mixture of logistics that are rounded to them.

    P(y) = sum_k w_k (F((y + 1/2 - loc_k) / scale_k) - F((y - 1/2 - loc_k) / scale_k)), where F is
    the sigmoid, and 0 and 255 take the tails. The channels of (height, width, 3) share their
    component; green's loc moves with red, and blue's with both.

    Args:
        components: the number of logistics.
    """

    components: int = 5

    def __post_init__(self) -> None:
        require_count("components", self.components)

    @property
    def colored(self) -> bool:
        return len(self.shape) == 3 and self.shape[-1] == 3

    @property
    def output_shape(self) -> tuple[int, ...]:
        if self.colored:
            return (*self.shape[:2], 10 * self.components)
        if len(self.shape) == 3:
            return (*self.shape[:2], self.shape[2] * 3 * self.components)
        return (*self.shape, 3 * self.components)

    def features(self, y: Array) -> Array:
        return y / MIDDLE - 1

    def elementwise(self, output: Array) -> Any:
        xp, batch = self.ppl.xp, output.shape[: output.ndim - len(self.output_shape)]
        if self.colored:
            parts = output.reshape(*batch, *self.shape[:2], 10, self.components)
            loc, raw, coupling = parts[..., 1:4, :], parts[..., 4:7, :], xp.tanh(parts[..., 7:, :])
        else:
            parts = output.reshape(*batch, *self.shape, 3, self.components)
            loc, raw, coupling = parts[..., 1, :], parts[..., 2, :], None
        log_scale = bounded(xp, raw + LOG_SCALE_START, *LOG_SCALE_RANGE) + math.log(MIDDLE)
        mixture = DiscretizedLogistic(
            self.ppl, parts[..., 0, :], MIDDLE * (1 + loc), log_scale, coupling
        )
        return self.ppl.distribution(mixture)
