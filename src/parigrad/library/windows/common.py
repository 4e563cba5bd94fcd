"""Where the windows of an array lie in its memory."""

from parigrad.core.sizes import maximum
from parigrad.ir.indices import Index
from parigrad.ir.kernel import Value
from parigrad.ir.layout import Layout
from parigrad.library.windows.op import Slides, taps_of, windows_of


def window_layout(padded: Layout, slides: Slides) -> Layout:
    """The windows over the last axes of an array that has all the padding that they need."""
    first = len(padded.shape) - len(slides)
    pairs = list(zip(slides, padded.strides[first:], strict=True))
    steps = [slide.dilation * stride for slide, stride in pairs] + [slide.stride * stride for slide, stride in pairs]
    return Layout(
        padded.shape[:first] + taps_of(slides) + windows_of(slides),
        (*padded.strides[:first], *steps),
        padded.offset + sum(maximum(-slide.before, 0) * stride for slide, stride in pairs),
    )


def offset_of(position: Value, layout: Layout) -> Value:
    return Index.of(position, layout.size).through(layout).emit(position.builder)
