"""The language model and its KV cache, compiled for one device."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openvino as ov

from ..configs.errors import SetupError
from ..configs.settings import Settings, needs_kernels
from ..kernels.calls import Segment
from ..models.attention import Window
from ..models.registry import Model
from ..models.rotary import Positions
from .attention import AttentionBackend, Floats, KernelBackend, PagedBackend, PlainBackend, compile_balanced
from .devices import Device

log = logging.getLogger(__name__)

_BACKENDS: dict[str, Callable[..., AttentionBackend]] = {"paged": PagedBackend, "plain": PlainBackend}  # the best first


class LanguageModel:
    def __init__(self, model: Model, device: Device, settings: Settings) -> None:
        self._decoder, self._weights, self._config = model.family.decoder, model.weights, model.family.decoder.config
        if device.needs_static_shapes:
            raise SetupError(f"{device.name} cannot run the language model: name it as --encoder-device instead")
        if self._decoder.state_floats and device.name != "CPU":
            raise SetupError(
                f"only a CPU can run this model's recurrent layers: name {device.name} as --encoder-device"
            )
        self._decoder.convert()
        self._head_kernels, self._trial_state = device.new_kernels(), np.zeros(self._decoder.state_floats, np.float32)
        with ThreadPoolExecutor(1) as beside:  # compiling a graph uses one core
            head = beside.submit(self._compile_head, device)
            self._start_backend(device, settings)
        self._head = head.result()

    def embed(self, token_ids: Sequence[int]) -> Floats:
        embeddings = np.zeros((len(token_ids), self._decoder.input_width), np.float32)
        embeddings[:, : self._config.hidden_size] = self._decoder.token_embeddings[token_ids]
        return embeddings

    def forward(self, embeddings: Floats, positions: Positions, windows: Sequence[Window], rows: list[int]) -> Floats:
        """Runs the windows' packed tokens, and returns the final hidden states of `rows`.

        Where a decoder has recurrent layers, a window without segments is a trial. All of those share one state.
        """
        if len(state := self._trial_state):
            trials = ([Segment(window.end, state if window.start else None, state)] for window in windows)
            windows = [it._replace(segments=it.segments or trial) for it, trial in zip(windows, trials, strict=True)]
        # A window's last token attends to all its KV, so a fault anywhere shows there.
        last_rows = np.cumsum([window.end - window.start for window in windows]) - 1
        rotation = self._config.rope_scaling.inputs(positions, self._config.head_size)
        inputs = {"embeddings": embeddings[:, None], **rotation}
        hidden = self.backend.run(inputs, windows, np.array([*rows, *last_rows], np.int32))
        if not np.isfinite(hidden).all():  # before any of this step's KV can be shared
            raise FloatingPointError("the language model returned values that are not finite")
        self._weights.check_unchanged()
        return hidden[: len(rows)]

    def logits(self, hidden: Floats) -> Floats:
        logits: Floats = self._head.infer([hidden])[0]
        return logits

    def _compile_head(self, device: Device) -> ov.InferRequest:
        head = compile_balanced(device, self._decoder.head_graph(self._head_kernels)).create_infer_request()
        head.infer([np.zeros((1, self._config.hidden_size), np.float32)])  # the first call packs the weights
        return head

    def _start_backend(self, device: Device, settings: Settings) -> None:
        backends = {name: kind for name, kind in _BACKENDS.items() if settings.attention in ("auto", name)}
        for attention, backend in ({"paged": KernelBackend} if needs_kernels(device.precision) else backends).items():
            try:
                self.attention = attention
                self.backend = backend(self._decoder, device, settings.kv_cache_bytes)
                self._check_kv()
                return
            except (RuntimeError, AttributeError, TypeError, FloatingPointError) as error:  # a private operation's
                cause = f"{attention} attention fails on {device.name} in {device.precision}: {error}"
                log.warning("%s", cause)
        raise SetupError(cause)

    def _check_kv(self) -> None:
        """Proves on two blocks that the device keeps KV from one call to the next, which every answer rests on."""
        end = self.backend.block_size + 2
        embeddings, positions = self.embed(list(range(end))), self._config.rope_scaling.positions(end, [])
        self.forward(embeddings[:-1], positions[:-1], [Window(0, end - 1, [0, 1])], [])
        chunked = self.forward(embeddings[-1:], positions[-1:], [Window(end - 1, end, [0, 1])], [0])
        whole = self.forward(embeddings, positions, [Window(0, end, [1, 0])], [end - 1])
        if not np.linalg.norm(chunked - whole) <= 0.2 * np.linalg.norm(whole):
            raise RuntimeError("a prompt in chunks does not equal the whole")
