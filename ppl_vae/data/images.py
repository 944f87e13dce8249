"""The layouts of an image: (height, width), with its channels last, or with them first."""

from array_api_compat import array_namespace

from ppl_vae.backends import Array
from ppl_vae.backends.site import move_axis

Shape = tuple[int, ...]
MOST_CHANNELS = 4


def channels_last(shape: Shape) -> Shape:
    first = len(shape) == 3 and shape[0] <= MOST_CHANNELS < min(shape[1:])
    return (*shape[1:], shape[0]) if first else shape


def _plain(shape: Shape) -> Shape:
    """Without a single channel."""
    if len(shape) == 3 and 1 in (shape[0], shape[2]):
        return shape[:2] if shape[2] == 1 else shape[1:]
    return shape


def _moves(have: Shape, want: Shape) -> tuple[int, int] | None:
    """Where the channels of a batch are, and where they go."""
    if len(have) == len(want) == 3:
        if (*have[1:], have[0]) == want and have[0] <= MOST_CHANNELS:
            return 1, -1
        if (have[2], *have[:2]) == want and have[2] <= MOST_CHANNELS:
            return -1, 1
    return None


def same_image(have: Shape, want: Shape) -> bool:
    return _plain(have) == _plain(want) or _moves(have, want) is not None


def laid_out(images: Array, want: Shape) -> Array:
    """A view of a batch in another layout of the same image."""
    have = tuple(images.shape[1:])
    if _plain(have) != _plain(want) and (moves := _moves(have, want)):
        return move_axis(array_namespace(images), images, *moves)
    return images.reshape(len(images), *want)
