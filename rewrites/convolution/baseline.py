"""How long XLA's own convolution takes.

Fitted to `python -m benchmarks passes --candidates`. Where XLA's time is erratic the estimate is its better
case, so that an error costs a gain rather than causing a loss.
"""

from graphopt.engine.rules import Site, estimates
from graphopt.engine.target import MICROSECOND, NANOSECOND, Target
from graphopt.rewrites.convolution.cost import as_matmul
from graphopt.rewrites.convolution.form import Convolution
from graphopt.rewrites.convolution.storage import stored_channels_last


@estimates("conv_general_dilated")
def xla_convolution(site: Site) -> float:
    conv = Convolution.read(site.node.output, site.facts)
    if conv is None:
        return 0.0
    return _on_cpu(conv, site.target) if site.target.is_cpu else _on_gpu(conv, site)


def misses_fast_path(conv: Convolution, target: Target) -> bool:
    """XLA's CPU back end transposes a convolution to channels-last, but not one in the body of a loop."""
    layouts = conv.image_layout, conv.filter_layout, conv.result_layout
    canonical = f"b{conv.spatial}gi", f"{conv.spatial}igo", f"b{conv.spatial}go"
    return target.is_cpu and target.inside_loop and layouts != canonical


def _on_cpu(conv: Convolution, target: Target) -> float:
    work, windows = conv.multiply_adds, conv.result.size // conv.outputs
    if misses_fast_path(conv, target):
        return 0.6 * NANOSECOND * work
    if "gb" in conv.image_layout:
        # Unless they are depthwise, batch groups are expanded to one dense convolution and then masked.
        each = 0.9 if conv.batch == 1 else max(0.4, 0.2 * conv.groups)
        return (each * work + 4 * conv.image.size) * NANOSECOND
    if conv.groups > 1 or conv.channels == conv.outputs == 1:
        # A loop over groups that gathers each window before it multiplies.
        return windows * (15 + 0.9 * conv.inputs * conv.taps) * NANOSECOND + work / 35e9
    dense = as_matmul(conv, target) + 40 * MICROSECOND
    if not conv.channels_last and conv.channels > 1:
        dense += 2.5 * conv.nbytes / target.bandwidth  # transposes on the way in and out
    if conv.is_filter_gradient:
        return 0.14 * NANOSECOND * work if conv.holes > 1 else dense * (2 if conv.places == 1 else 1.3)
    gathering = 0.25 * NANOSECOND * windows * conv.taps * min(conv.inputs, 4) / conv.holes * (conv.taps > 1)
    return dense + gathering + (work / (110e9 * min(conv.outputs, 4)) if conv.holes >= 16 else 0)


def _on_gpu(conv: Convolution, site: Site) -> float:
    target = site.target
    if conv.channels == conv.outputs == 1:
        seconds = _cudnn_depthwise(conv, target)
    elif conv.groups > 1:
        seconds = _cudnn_grouped(conv, target)
    else:
        seconds = _cudnn_dense(conv, target)
    transposes = conv.groups * conv.channels > 1 and not stored_channels_last(conv, site)
    return target.launch + seconds + (2.3 * conv.nbytes / target.bandwidth if transposes else 0)


def _cudnn_depthwise(conv: Convolution, target: Target) -> float:
    is_gradient, work = conv.is_filter_gradient, conv.multiply_adds
    steps = [
        (axis.dilation, axis.stride) if is_gradient else (axis.stride, axis.dilation) for axis in conv.axes
    ]
    window = [axis.places if is_gradient else axis.window for axis in conv.axes]
    passes = 1.15 if is_gradient else 1.4
    if conv.holes > 1 or any(stride > 1 for stride, _ in steps):
        passes = 2.2
    rate = 7e12
    if any(dilation > 1 for _, dilation in steps) or (len(conv.axes) > 2 and not is_gradient):
        rate = 0.2e12
    elif conv.groups == 1 or len(window) == 1:
        rate = 1.2e12 if conv.groups == 1 else 2e12
    elif window not in ([3, 3], [5, 5], [7, 7]):  # the windows that cuDNN has kernels for
        rate = 0.5e12
    elif window == [7, 7] and conv.dtype.itemsize > 2 and conv.groups > 4:
        rate = 0.4e12 if is_gradient else 2.7e12
    # The filter gradient also pays for each channel of each image, which shows on small ones.
    planes = conv.groups * conv.inputs * 0.2 * NANOSECOND if is_gradient else 0
    return 5 * MICROSECOND + planes + max(passes * conv.nbytes / target.bandwidth, work / rate)


def _cudnn_grouped(conv: Convolution, target: Target) -> float:
    if min(conv.channels, conv.outputs) < 4:
        return conv.multiply_adds / 0.4e12
    seconds = as_matmul(conv, target, tile=16)
    if conv.channels not in (4, 8, 16, 32):  # cuDNN has kernels for these; other groups run one after another
        seconds = max(seconds, (conv.groups - 1) * 18 * MICROSECOND)
    if conv.is_filter_gradient:
        return seconds * (8 if len(conv.axes) > 2 else 2)
    return seconds


def _cudnn_dense(conv: Convolution, target: Target) -> float:
    work, seconds = conv.multiply_adds, as_matmul(conv, target)
    if conv.holes == 1:
        if conv.channels < 8:
            return max(seconds, work * 8 / conv.channels / 25e12)
        return seconds * (2.2 if conv.is_filter_gradient and conv.places > 1 else 1)
    if conv.is_filter_gradient:
        return max(seconds, work / (350e12 if conv.dtype.itemsize == 2 else 25e12))
    # XLA calls cuDNN's input gradient only if it can see the filter reversed; otherwise zeros are multiplied.
    reversed_filter = conv.taps == 1 or conv.filter.made_by("rev") or conv.filter.literal is not None
    if reversed_filter and conv.holes <= 4 and conv.outputs >= 16:
        return seconds
    padding = max(1, (32 if conv.holes <= 4 or conv.outputs == 1 else 4) / conv.outputs)
    return max(seconds, work * padding / (190e12 if conv.dtype.itemsize == 2 else 100e12))
