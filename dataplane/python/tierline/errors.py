"""tierline's exceptions. What the file system refuses is an ordinary OSError."""


class TierlineError(Exception):
    """The base of all the others."""


class FormatError(TierlineError, ValueError):
    """A safetensors or Arrow file is truncated or inconsistent."""


class UnsupportedError(TierlineError, ValueError):
    """A file or tensor is valid, but uses something that cannot be mapped or stored."""


class BufferTooSmallError(TierlineError, ValueError):
    """A buffer is shorter than the length that was asked for."""


class ReadOnlyBufferError(TierlineError, ValueError):
    """A buffer that was to be filled cannot be written."""


class NotContiguousError(TierlineError, ValueError):
    """A buffer has gaps, or is not in row-major order."""


class GpuError(TierlineError, RuntimeError):
    """The GPU's driver refused a call."""


class NoGpuError(GpuError):
    """There is no driver, or no GPU with that number."""


class GpuFullError(GpuError, MemoryError):
    """The GPU, or its tier, has no room."""


class SharingOffError(GpuError):
    """`shared=True` needs a GPU tier and a volume with gpuSharing."""


class AgentError(TierlineError, ConnectionError):
    """The node's agent stayed out of reach, or does not speak this library's protocol."""


class ForkedError(TierlineError, RuntimeError):
    """The object, or the GPU, belongs to the process that this one was forked from."""
