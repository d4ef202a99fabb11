"""One request's tokens and bytes, and the phases that it goes through."""

from dataclasses import dataclass

from daybreak_cli.tools.plan.footprint import Footprint
from daybreak_cli.tools.plan.timing import Limit, RankPeers, Step, Time
from daybreak_cli.tools.plan.traffic import Traffic
from daybreak_cli.tools.plan.workers import Planner, Worker
from daybreak_core.errors import RequestError, SetupError
from daybreak_core.settings import Settings
from daybreak_engine.scheduler.kv_cache_manager import STATE_CHECKPOINT_STRIDE
from daybreak_engine.worker.kv_transfer.offload import next_save
from kvstore.keys import BLOCK_TOKENS


@dataclass(frozen=True)
class Phase:
    seconds: float
    tokens_per_second: float
    limit: Limit
    shares: dict[str, float]  # Of the time, by what it is spent on.

    @classmethod
    def of(cls, time: Time, tokens: float) -> "Phase":
        shares = {name: round(part / time.seconds, 3) for name, part in time._asdict().items()}
        return cls(time.seconds, tokens / time.seconds, time.limit, shares)


class PlannedRequest:
    def __init__(self, planner: Planner, footprint: Footprint, traffic: Traffic) -> None:
        self.traffic, self._rate = traffic, planner.hardware.transfer_gb_per_second * 1e9
        self.image: Time | None = None
        self.image_tokens = 0
        if planner.whole.network.vision_encoder:
            try:
                self._trace_image(planner)
            except SetupError:  # A config alone does not say how images are cut up.
                if traffic.images:
                    raise
            except RequestError as error:
                raise SetupError(f"--image-size is refused. {error}") from error
        elif traffic.images:
            raise SetupError(f"{planner.model.name} takes no images. Leave out --images.")
        self.new = traffic.input_len + traffic.images * self.image_tokens
        self.prompt = traffic.prefix_len + self.new
        self.length = self.prompt + traffic.output_len
        if self.length > planner.model.max_model_len:
            raise SetupError(
                f"A request has {self.length:,} tokens, but at most {planner.model.max_model_len:,} fit. "
                "Lower --input-len, --prefix-len, --output-len or --images, or raise any --max-model-len."
            )
        self._token_bytes, self._state_checkpoint = (
            footprint.kv_bytes_per_token,
            footprint.state_bytes_per_sequence,
        )
        self.transfer_bytes = self._bytes(self.prompt)
        # With no prefix to find again, there are no store nodes.
        has_store = traffic.prefix_len > 0
        self.fetched_bytes = has_store * self._bytes(traffic.prefix_len)
        copies = has_store * Settings.kv_replicas
        strides = (self.prompt - 1) // STATE_CHECKPOINT_STRIDE - traffic.prefix_len // STATE_CHECKPOINT_STRIDE
        self.kept_prompt_bytes = copies * self._bytes(self.new, 1 + strides)
        self.kept_reply_bytes = copies * self._bytes(traffic.output_len, self._saves_of_reply())

    def _saves_of_reply(self) -> int:
        """Each has the latest state checkpoint, and the last is at its end."""
        blocks, saves = self.prompt // BLOCK_TOKENS, 1
        while (blocks := next_save(blocks)) < self.length // BLOCK_TOKENS:
            saves += 1
        return saves

    def _trace_image(self, planner: Planner) -> None:
        trace = planner.whole.image(self.traffic.image_size)
        one_image = planner.timer.time(trace.work, Step(trace.scale, 1, trace.scale), RankPeers())
        self.image, self.image_tokens = Time().plus(one_image, trace.images), trace.tokens

    def _bytes(self, tokens: int, state_checkpoints: int = 1) -> int:
        return tokens * self._token_bytes + state_checkpoints * self._state_checkpoint

    def moving(self, size: float) -> float:
        """How long one process takes to send or receive that much state."""
        return size / self._rate

    def transfer_seconds(self, prefill_seconds: float, rows: int) -> float:
        """Blocks stream while later chunks are computed, so mostly the last chunk's are waited for."""
        last = self._bytes((self.new - 1) % rows + 1)
        return max(self.moving(last), self.moving(self.transfer_bytes) - prefill_seconds)

    def prefill(self, worker: Worker, rows: int, prompts: int = 1) -> tuple[Time, float]:
        return worker.prefill(self.traffic.prefix_len, self.new, rows, prompts)

    def decode(self, worker: Worker, sequences: int) -> Time:
        return worker.decode(sequences, self.prompt + self.traffic.output_len / 2)

    def alone(self, worker: Worker) -> dict[str, Phase]:
        """With nothing else to serve. Vision is for one image, and decode for one token."""
        rows = Settings.max_num_batched_tokens
        prefill, _ = self.prefill(worker, rows)
        phases = {"vision": Phase.of(self.image, self.image_tokens)} if self.image else {}
        return phases | {
            "prefill": Phase.of(prefill, self.new),
            "hand_over": Phase.of(Time(link=self.moving(self.transfer_bytes)), self.prompt),
            "decode": Phase.of(self.decode(worker, 1), 1),
        }
