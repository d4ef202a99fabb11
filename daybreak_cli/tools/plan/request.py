"""Models one average request: its token counts, the KV that it transfers, and the time of each phase."""

from dataclasses import dataclass

from daybreak_cli.tools.plan.footprint import Footprint
from daybreak_cli.tools.plan.timing import Limit, RankPeers, StepShape, TimeBreakdown
from daybreak_cli.tools.plan.traffic import Traffic
from daybreak_cli.tools.plan.workers import CapacityPlanner, PlannedWorker
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.settings import Settings
from daybreak_engine.scheduler.kv_cache_manager import STATE_CHECKPOINT_STRIDE
from daybreak_engine.worker.kv_transfer.offload import next_save
from kvstore.keys import BLOCK_TOKENS


@dataclass(frozen=True)
class Phase:
    """Holds the predicted duration, throughput and bottleneck of one phase of a request."""

    seconds: float
    tokens_per_second: float
    limit: Limit
    shares: dict[str, float]  # The fraction of the time in each field of `TimeBreakdown`.

    @classmethod
    def of(cls, time: TimeBreakdown, tokens: float) -> "Phase":
        """Return the phase that processes `tokens` tokens in `time`."""
        shares = {name: round(part / time.seconds, 3) for name, part in time._asdict().items()}
        return cls(time.seconds, tokens / time.seconds, time.limit, shares)


class PlannedRequest:
    """Computes the token counts, KV transfer sizes and phase times of the traffic's average request.

    `transfer_bytes` is what the prefill worker sends to the decode worker. `fetched_bytes` is the cached
    prefix that the prefill worker reads from the shared KV store. `stored_prompt_bytes` and
    `stored_reply_bytes` are what prefill and decode write to that store, counting every replica. All four
    include checkpoints of any recurrent state. The last three are 0 if the traffic has no cached prefix,
    since no store is planned then. `image` is the time to encode one image, or None if that is unknown or the
    model has no vision encoder.

    The constructor raises SetupError if the request exceeds the model's context, or has images that the model
    cannot take.
    """

    def __init__(self, planner: CapacityPlanner, footprint: Footprint, traffic: Traffic) -> None:
        self.traffic, self._transfer_rate = traffic, planner.hardware.transfer_gb_per_second * 1e9
        self.image: TimeBreakdown | None = None
        self.image_tokens = 0
        if planner.unsharded.network.vision_encoder:
            try:
                self._trace_image(planner)
            except (
                SetupError
            ):  # The image processor's config may be absent, which matters only with --images.
                if traffic.images:
                    raise
            except RequestError as error:
                raise SetupError(f"--image-size is refused. {error}") from error
        elif traffic.images:
            raise SetupError(f"{planner.model.name} takes no images. Leave out --images.")
        self.num_new_tokens = traffic.input_len + traffic.images * self.image_tokens
        self.num_prompt_tokens = traffic.prefix_len + self.num_new_tokens
        self.num_tokens = self.num_prompt_tokens + traffic.output_len
        if self.num_tokens > planner.model.max_model_len:
            raise SetupError(
                f"A request has {self.num_tokens:,} tokens, "
                f"but at most {planner.model.max_model_len:,} fit. "
                "Lower --input-len, --prefix-len, --output-len or --images, or raise any --max-model-len."
            )
        self._token_bytes, self._state_checkpoint_bytes = (
            footprint.kv_bytes_per_token,
            footprint.state_bytes_per_sequence,
        )
        self.transfer_bytes = self._bytes(self.num_prompt_tokens)
        # Store nodes are planned only if requests have a cached prefix.
        has_store = traffic.prefix_len > 0
        self.fetched_bytes = has_store * self._bytes(traffic.prefix_len)
        copies = has_store * Settings.kv_replicas
        strides = (
            self.num_prompt_tokens - 1
        ) // STATE_CHECKPOINT_STRIDE - traffic.prefix_len // STATE_CHECKPOINT_STRIDE
        self.stored_prompt_bytes = copies * self._bytes(self.num_new_tokens, 1 + strides)
        self.stored_reply_bytes = copies * self._bytes(traffic.output_len, self._num_reply_saves())

    def _num_reply_saves(self) -> int:
        """Return how many times a decode worker writes one reply's KV to the shared KV store.

        The count includes the final write when the reply ends. Each write includes the latest checkpoint of
        the recurrent state.
        """
        blocks, saves = self.num_prompt_tokens // BLOCK_TOKENS, 1
        while (blocks := next_save(blocks)) < self.num_tokens // BLOCK_TOKENS:
            saves += 1
        return saves

    def _trace_image(self, planner: CapacityPlanner) -> None:
        trace = planner.unsharded.image(self.traffic.image_size)
        one_tile = planner.cost_model.time(trace.work, StepShape(trace.scale, 1, trace.scale), RankPeers())
        self.image, self.image_tokens = TimeBreakdown().plus(one_tile, trace.tiles), trace.tokens

    def _bytes(self, tokens: int, state_checkpoints: int = 1) -> int:
        """Return the bytes of `tokens` tokens of KV and `state_checkpoints` copies of the recurrent state."""
        return tokens * self._token_bytes + state_checkpoints * self._state_checkpoint_bytes

    def seconds_to_transfer(self, size: float, worker: PlannedWorker | None = None) -> float:
        """Return the seconds in which a replica of `worker`, or else a store node, moves `size` bytes of KV.

        A worker's ranks move their own shards at the same time, so the fullest rank sets the pace.
        """
        share = worker.rank_kv_bytes(self.num_prompt_tokens) / self.transfer_bytes if worker else 1
        return size * share / self._transfer_rate

    def transfer_delay(self, worker: PlannedWorker, prefill_seconds: float, rows: int) -> float:
        """Return the seconds from the end of prefill until the decode worker has all the prompt's KV.

        Prefill on `worker` takes `prefill_seconds`, in chunks of `rows` tokens. KV is sent while later chunks
        are computed, so usually only the last chunk's KV is left to send.
        """
        last = self._bytes((self.num_new_tokens - 1) % rows + 1)
        return max(
            self.seconds_to_transfer(last, worker),
            self.seconds_to_transfer(self.transfer_bytes, worker) - prefill_seconds,
        )

    def prefill(self, worker: PlannedWorker, rows: int, prompts: int = 1) -> tuple[TimeBreakdown, float]:
        """Predict the prefill of `prompts` copies of this request on `worker`, in chunks of `rows` tokens.

        Return the batch's latency, and the seconds for which the batch occupies the worker.
        """
        return worker.prefill(self.traffic.prefix_len, self.num_new_tokens, rows, prompts)

    def decode(self, worker: PlannedWorker, sequences: int) -> TimeBreakdown:
        """Predict the time per output token when `worker` decodes `sequences` copies of this request at once.

        `sequences` counts the batch of one data-parallel replica. Each copy is assumed to be halfway through
        its reply.
        """
        return worker.decode(sequences, self.num_prompt_tokens + self.traffic.output_len / 2)

    def alone(self, worker: PlannedWorker) -> dict[str, Phase]:
        """Predict how long each phase of this request takes if `worker` serves no other request.

        The keys are "vision" (one image, and absent if `image` is None), "prefill", "hand_over" (the whole KV
        transfer from prefill to decode, as if none of it overlapped prefill) and "decode" (one token).
        """
        rows = worker.settings.batch_limits.max_num_batched_tokens
        prefill, _ = self.prefill(worker, rows)
        phases = {"vision": Phase.of(self.image, self.image_tokens)} if self.image else {}
        return phases | {
            "prefill": Phase.of(prefill, self.num_new_tokens),
            "hand_over": Phase.of(
                TimeBreakdown(link=self.seconds_to_transfer(self.transfer_bytes, worker)),
                self.num_prompt_tokens,
            ),
            "decode": Phase.of(self.decode(worker, 1), 1),
        }
