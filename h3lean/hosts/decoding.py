"""What both hosts' video VAEs share: standing in for their windows, decoder and blocks during one decode."""

from __future__ import annotations

import collections
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ..backends.select import Platform
from ..geometry import PIXELS_PER_LATENT
from ..sampling.retry import Host
from ..vae.block import BlockRunner, DecoderBlock, why_not_fused
from ..vae.needs import UNLIMITED, Allowance, window_needs
from ..vae.recovery import Needs, Recovery
from ..vae.shards import ShardedBlocks, choose_cards
from ..vae.tiles import TileBatches
from .modules import replaced

logger = logging.getLogger("h3lean")

# How far launches may run ahead of the GPU: enough to hide the host's tiling, little enough to cancel at once.
BLOCKS_AHEAD = 8


class LeanDecoder:
    """`blocks` describes those of the host's that we can run. With `only_fused`, the host's beat library kernels."""

    def __init__(
        self, decoder: Any, blocks: Mapping[Any, DecoderBlock], platform: Platform, only_fused: bool = False
    ) -> None:
        self.decoder, self._platform = decoder, platform
        reason = why_not_fused(list(blocks.values()), platform)
        blocks = {} if reason and only_fused else blocks
        self._runners = {module: BlockRunner(block, platform, fused=not reason) for module, block in blocks.items()}
        self._queued: collections.deque[torch.cuda.Event] = collections.deque()
        self._sharded: ShardedBlocks | None = None

        hosts = len(decoder.transformer_blocks) - len(blocks)
        self._code = "host" if hosts else "library" if reason else "fused"
        parts = [f"library kernels (as {reason})" if reason else "Hopper kernels"] if blocks else []
        self.report = ", ".join(parts + [f"{hosts} blocks through the host's own code"] * bool(hosts))

    def needs(self, latent_shape: Sequence[int], allowance: Allowance) -> Needs:
        """Call `spread` first: several cards need a large batch to share."""
        height, width = (side * PIXELS_PER_LATENT for side in latent_shape[-2:])
        size, channels = self._platform.dtype.itemsize, self.decoder.proj_out.in_features
        return window_needs(height, width, size, channels, self._code, UNLIMITED if self._sharded else allowance)

    def spread(self, devices: str, latent_shape: Sequence[int]) -> None:
        """Let the cards that `devices` allows take some of each batch."""
        if devices == "disabled":
            return
        runners = list(self._runners.values())
        if len(runners) < len(self.decoder.transformer_blocks):
            logger.warning("h3lean: one card decodes, as some blocks run through the host's own code")
        elif len(cards := choose_cards(devices, runners, latent_shape)) > 1:
            self._sharded = ShardedBlocks(runners, cards)
            self.report += f", on {' and '.join(map(str, cards))}"

    @contextmanager
    def installed(
        self, vae: Any, window: str, recovery: Recovery, adapt: Callable[..., tuple[Tensor, Tensor]]
    ) -> Iterator[None]:
        """`window` names the method that decodes one. `adapt` turns a block's arguments into the runner's."""
        logger.info("h3lean: decoding tiles in batches of up to %d; %s", recovery.batch, self.report)
        batches = TileBatches.of_decoder(self.decoder, lambda: recovery.batch)
        lean_window = functools.partial(batches.window, getattr(vae, window))
        with ExitStack() as stack:
            if self._sharded:
                lean_window = functools.partial(self._sharded.guard, lean_window)
                stack.callback(self._sharded.release)
            for module in self.decoder.transformer_blocks:
                forward = functools.partial(self._block, module, module.forward, recovery.host, adapt)
                stack.enter_context(replaced(module, "forward", forward))
            stack.enter_context(replaced(self.decoder, "forward", batches.tile))
            stack.enter_context(replaced(vae, window, recovery.guard(lean_window)))
            yield

    def _block(self, module: Any, host_forward: Any, host: Host, adapt: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(self._queued) > BLOCKS_AHEAD:
            self._queued.popleft().synchronize()
        host.check_interrupt()
        if module in self._runners and len(args) == 2 and not kwargs:
            runner, operands = self._runners[module], adapt(module, *args)
            result = self._sharded(runner, *operands) if self._sharded else runner(*operands)
        else:
            result = host_forward(*args, **kwargs)
        if result.is_cuda:
            self._queued.append(torch.cuda.current_stream(result.device).record_event())
        return result
