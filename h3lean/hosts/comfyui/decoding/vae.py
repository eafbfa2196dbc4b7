"""A ComfyUI VAE that evicts first, recovers from running out of memory and decodes through the engine."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.model_management as management
import torch
from comfy.ldm.minimax.audio_vae import MiniMaxH3AudioVAE
from torch import Tensor

from ....backends.select import Platform
from ....errors import NonFiniteError, UnsupportedError
from ....geometry import PIXELS_PER_LATENT, VIDEO_CHANNELS
from ....parallel import cards
from ....progress import shown_by
from ....settings import Settings
from ....units import MIB
from ....vae.frames import Sink, TensorSink, delivery
from ....vae.latents import require_latent
from ....vae.needs import TILE_PIXELS
from ....vae.recovery import Needs, Recovery
from ....vae.sound import SOUND_WINDOW, in_windows
from ...modules import replaced
from ..checkpoints.rescue import rescued
from ..display import show_on_running_node
from ..subclasses import mixed_into
from .decoder import Window, allowance, block_arguments, lean_decoder
from .encoder import batched_stills, fused_encoder
from .frame_buffer import frame_buffer
from .latent_windows import decode_from_anywhere
from .memory import VaeHost, reloading_quickly
from .references import References
from .system_memory import require_system_memory

# The host's methods that can simply be called again: a window, and what finishes it.
REPEATABLE = ("_adaptive_encode", "_adaptive_decode", "_finalize_pixels")

# The first use of a kernel tries it out.
TRIAL_BYTES = 64 * MIB


def kind_of(vae: Any) -> str:
    vae.throw_exception_if_invalid()
    if isinstance(vae.first_stage_model, MiniMaxH3AudioVAE):
        return "audio"
    if (vae.latent_channels, vae.latent_dim) == (VIDEO_CHANNELS, 3):
        return "video"
    raise UnsupportedError(
        f"h3lean works only on MiniMax H3's VAEs, but this is a {type(vae.first_stage_model).__name__}. "
        "Load H3's video or audio VAE, or bypass the node."
    )


def make_lean_vae(vae: Any, device: str = "default", kernels: str | None = None, devices: str | None = None) -> Any:
    """A copy that shares the weights, unless it is pinned to another card."""
    kind_of(vae)
    lean = mixed_into(copy.copy(vae), LeanVae)
    lean.kernels, lean.references = kernels or lean.kernels, lean.references or References()
    card = management.resolve_gpu_device_option(device)
    if card is None and device != "default":
        raise UnsupportedError(f"device is {device!r}, but ComfyUI sees no such card. Use default.")
    if card is not None and card != vae.device:
        lean.patcher = vae.patcher.deepclone_multigpu(new_load_device=card)
        lean.patcher.offload_device = management.vae_offload_device()
        lean.first_stage_model, lean.device = lean.patcher.model, card
    if devices is not None:
        lean.devices = Settings(devices=devices).devices
        cards.require(lean.devices, lean.device)
    return lean


class LeanVae:
    """Mixed in before the host's class, whose own retry repeats the failed call unchanged."""

    kernels, devices, references = "auto", "disabled", None

    def clone(self: Any) -> Any:
        """The host's own, in later releases, builds a stock VAE."""
        clone = copy.copy(self)
        clone.patcher = self.patcher.clone()
        return clone

    def decode(self: Any, samples_in: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        model = self.first_stage_model
        with rescued(samples_in):
            require_latent(samples_in, kind_of(self))
            if is_streaming(self) and management.is_device_cpu(self.output_device):
                require_system_memory(model.decode_output_shape(samples_in.shape), self.vae_output_dtype())
            with reloading_quickly(self.patcher), ExitStack() as stack:
                if not (plain := _plain_decode(self, samples_in.shape)):
                    decode = stack.enter_context(decoding(self, samples_in.shape, host_loads=True))
                stack.enter_context(replaced(model, "decode", plain or functools.partial(_into_tensor, decode)))
                decoded = super().decode(samples_in, *args, **kwargs)  # type: ignore[misc]
            if (plain or kind_of(self) == "audio") and not decoded.sum(dtype=torch.float32).isfinite():
                raise NonFiniteError(f"The {kind_of(self)} VAE produced NaN or infinity.")
            return decoded

    def encode(self: Any, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        shape = tuple(pixel_samples.movedim(-1, 1).shape)
        if kind_of(self) == "video" and len(shape) == 4:
            shape = (1, shape[1], shape[0], *shape[2:])
        if len(shape) != (5 if kind_of(self) == "video" else 3):
            raise UnsupportedError(f"H3's {kind_of(self)} VAE cannot encode this input. Connect the other VAE.")
        hosts = functools.partial(super().encode, pixel_samples, *args, **kwargs)  # type: ignore[misc]
        encode = functools.partial(_encode, self, shape, hosts)
        return encode() if args or kwargs else self.references.encode(self, pixel_samples, encode)

    # H3 tiles by itself, and ignores these sizes. The host's tiled calls only copy the whole clip once more.
    def decode_tiled(self, samples: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.decode(samples)

    def encode_tiled(self, pixel_samples: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.encode(pixel_samples)


def _is_one_tile(vae: Any, shape: Sequence[int]) -> bool:
    """With nothing to batch, the host's blocks are done before ours would be set up."""
    return kind_of(vae) == "video" and max(shape[-2:]) * PIXELS_PER_LATENT <= TILE_PIXELS


def _plain_decode(vae: Any, shape: Sequence[int]) -> Callable[..., Tensor] | None:
    """The host's with nothing but recovery, for one tile that evicts nothing. It gives the same frames."""
    if not _is_one_tile(vae, shape):
        return None
    host, needs = VaeHost(vae, "decode"), Needs(int(vae.memory_used_decode(shape, vae.vae_dtype)))
    if not host.has_room(needs.fixed_bytes):
        return None
    return Recovery(host, needs, "The video decode").guard(vae.first_stage_model.decode)


def _encode(vae: Any, shape: Sequence[int], host_encode: Callable[[], Tensor]) -> Tensor:
    model, needs = vae.first_stage_model, Needs(int(vae.memory_used_encode(shape, vae.vae_dtype)))
    with (
        management.cuda_device_context(vae.device),
        shown_by(show_on_running_node),
        reloading_quickly(vae.patcher),
        batched_stills(model, shape),
        _guarded(vae, VaeHost(vae, "encode"), needs, host_loads=True) as recovery,
        fused_encoder(model, Platform(vae.device, vae.vae_dtype, vae.kernels)),
        replaced(model, "encode", recovery.guard(model.encode, making_room=True)),
    ):
        return host_encode()


def is_streaming(vae: Any) -> bool:
    return getattr(vae.first_stage_model, "comfy_has_chunked_io", False)


@contextmanager
def decoding(vae: Any, shape: Sequence[int], host_loads: bool = False) -> Iterator[Callable[..., Any]]:
    """Loads the VAE and yields its model's `decode`. Given a sink, that streams one clip into it."""
    is_audio = kind_of(vae) == "audio"
    if is_audio:
        shape = (*shape[:-1], min(shape[-1], SOUND_WINDOW))
    model, host_decode, host = vae.first_stage_model, vae.first_stage_model.decode, VaeHost(vae, "decode")
    with management.cuda_device_context(vae.device), shown_by(show_on_running_node), ExitStack() as stack:
        trial = Recovery(host, Needs(TRIAL_BYTES), "Loading the VAE's kernels")
        shared = vae.devices != "disabled" and (vae.devices != "auto" or len(cards.visible()) > 1)
        describe = trial.guard(lean_decoder, making_room=True)
        lean = None if _is_one_tile(vae, shape) else describe(model, vae.device, vae.vae_dtype, vae.kernels, shared)
        if lean:
            lean.spread(vae.devices, shape)
            needs = lean.needs(shape, allowance(model, shape))
        else:
            needs = Needs(int(vae.memory_used_decode(shape, vae.vae_dtype)))
        recovery = stack.enter_context(_guarded(vae, host, needs, host_loads, windows_guarded=bool(lean)))
        if lean:
            stack.enter_context(lean.installed(model, "_adaptive_decode", recovery, block_arguments))
            stack.enter_context(replaced(model, "_adaptive_decode", Window.returned_by(model._adaptive_decode)))

        def decode(latent: Tensor, sink: Sink | None = None, first_frame: int = 0, **options: Any) -> Any:
            attempt = recovery.guard(host_decode, making_room=True)
            if is_audio:
                return in_windows(lambda window: attempt(window.to(vae.device, vae.vae_dtype), **options), latent)
            if sink is None:
                return attempt(latent, **options)
            with (
                delivery(sink, vae.device, first_frame) as deliver,
                frame_buffer(model, latent, recovery.guard(deliver)) as buffer,
            ):
                attempt = recovery.guard(decode_from_anywhere, making_room=True)
                return attempt(vae, host_decode, latent, buffer, **options)

        yield decode


@contextmanager
def _guarded(
    vae: Any, host: VaeHost, needs: Needs, host_loads: bool, windows_guarded: bool = False
) -> Iterator[Recovery]:
    model, activity = vae.first_stage_model, host.activity
    recovery = Recovery(host, needs, f"The {kind_of(vae)} {activity}")
    with ExitStack() as stack:
        stack.callback(management.soft_empty_cache)  # streamed weights cannot use what torch has cached
        stack.enter_context(replaced(vae, f"memory_used_{activity}", lambda *_: recovery.wanted))
        recovery.guard(host.prepare_for_load if host_loads else host.load, making_room=True)(recovery.wanted)
        for name in REPEATABLE:
            if hasattr(model, name) and not (windows_guarded and name == "_adaptive_decode"):
                stack.enter_context(replaced(model, name, recovery.guard(getattr(model, name))))
        yield recovery


def _into_tensor(decode: Callable[..., Any], latent: Tensor, output_buffer: Any = None, **options: Any) -> Tensor:
    if output_buffer is None:
        return decode(latent, **options)
    for clip, video in zip(latent, output_buffer, strict=True):
        decode(clip[None], TensorSink(video), **options)
    return output_buffer
