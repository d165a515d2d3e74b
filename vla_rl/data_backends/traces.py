"""`data=traces`: conversations that were sampled and rewarded elsewhere, in groups."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl.config.schema import setting
from vla_rl.data_backends.base import DataBackend, LazyTasks
from vla_rl.data_backends.conversation import Conversation, MalformedCall, reply_of, up_to
from vla_rl.data_backends.rows import RowConfig, held_out_indices, read_conversation, read_parts
from vla_rl.data_backends.tables import Table
from vla_rl.errors import UserError, blaming
from vla_rl.records import Reply, Task, Trace

log = logging.getLogger(__name__)

GROUP_COLUMNS = ("group", "group_id")
MAX_NAMED = 20
MAX_LOGPROB = 1e-3
"""Above 0, by rounding."""


@dataclass
class TraceConfig(RowConfig):
    holdout: int = setting(0, "Hold this many groups of data.path out, the same for every seed.", low=0, free=True)
    reward_column: str = setting("reward", "Each trace's reward.")
    group_column: str | None = setting(None, "Traces with the same value are compared. Unset: group or group_id.")


@dataclass
class _Row:
    name: str
    conversation: Conversation
    turns: dict[int, list[float] | None]
    """The places of the sampled messages, and their log-probs."""
    reward: float


class TraceData(DataBackend):
    """A task is a group. Its demonstration, for SFT and for validation's loss, is its best trace."""

    Config = TraceConfig

    def __init__(self, config: TraceConfig) -> None:
        super().__init__(config)
        table, held_out = read_parts(config)
        self._fingerprint = f"{table.fingerprint()}, {config.holdout} held out"
        groups, self.skipped = self._groups(table)
        held = held_out_indices(len(groups), config.holdout, "groups")
        self._training = [group for index, group in enumerate(groups) if index not in held]
        self._held_out = [groups[index] for index in sorted(held)] or self._groups(held_out)[0]

    def training(self) -> Sequence[Task]:
        return LazyTasks(len(self._training), lambda index: self._task(self._training[index]))

    def held_out(self) -> Sequence[Task]:
        return LazyTasks(len(self._held_out), lambda index: self._task(self._held_out[index]))

    def fingerprint(self) -> str:
        return self._fingerprint

    def _groups(self, table: Table) -> tuple[list[list[_Row]], int]:
        """Those that can be learned from, and how many traces are left out."""
        groups: dict[str, list[_Row]] = {}
        faults = []
        for name, values in table.rows:
            try:
                with blaming(name):
                    group, row = self._row(name, {k: v for k, v in values.items() if v is not None}, table.folder)
            except MalformedCall as error:
                faults.append(str(error).removesuffix("."))
                continue
            if row.turns and not math.isnan(row.reward):
                groups.setdefault(group, []).append(row)
            else:
                faults.append(f"{name} has no {self.config.reward_column if row.turns else 'assistant turn'}")
        faults += [f"{rows[0].name} is alone in the group {group}" for group, rows in groups.items() if len(rows) == 1]
        if 2 * len(faults) > len(table.rows):
            raise UserError(
                f"{len(faults)} of the {len(table.rows)} traces cannot be learned from: {'; '.join(faults[:3])}. "
                "Each needs an assistant turn, a reward (data.reward_column) and another trace in its group."
            )
        if faults:
            rest = [f"and {len(faults) - MAX_NAMED} more"] if len(faults) > MAX_NAMED else []
            log.warning(
                "\n  ".join([f"Skipping {len(faults)} of {len(table.rows)} traces:", *faults[:MAX_NAMED], *rest])
            )
        return [rows for rows in groups.values() if len(rows) > 1], len(faults)

    def _row(self, name: str, values: dict[str, Any], folder: Path) -> tuple[str, _Row]:
        config = self.config
        wanted = [config.group_column] if config.group_column else GROUP_COLUMNS
        group = next((values[key] for key in wanted if key in values), None)
        if group is None:
            raise UserError(
                f"no {' or '.join(wanted)}. Add one, or set data.group_column to one of {', '.join(values)}."
            )
        conversation, _, _, turns = read_conversation(config, values, folder)
        conversation.check_trainable(turns)
        reward = _number(config.reward_column, values.get(config.reward_column, math.nan))
        sampled = list(map(_take_sampled, conversation.messages))
        # 7, 7.0 and "7" are one group: tables change the types of ids.
        whole = isinstance(group, float) and group.is_integer()
        key = (
            str(int(group) if whole else group)
            if isinstance(group, str | int | float)
            else json.dumps(group, default=str)
        )
        return key, _Row(name, conversation, {turn: sampled[turn] for turn in turns}, reward)

    def _task(self, rows: Sequence[_Row]) -> Task:
        traces = []
        for row in rows:
            with blaming(row.name):
                whole = row.conversation.load(self.config.video_fps, self.config.video_frames)
            turns = [(up_to(whole, at), reply_of(whole.messages[at]), logprobs) for at, logprobs in row.turns.items()]
            traces.append(Trace(row.name, turns, row.reward))
        best = max(traces, key=lambda trace: trace.reward)
        demonstrations = [(seen, action) for seen, action, _ in best.turns]
        return Task(f"the group of {rows[0].name}", traces[0].turns[0][0], {}, demonstrations, traces=traces)


def _number(key: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if math.isinf(number):
        raise UserError(f"{key} must be a finite number, not {str(value)[:80]!r}.")
    return number


def _take_sampled(message: dict[str, Any]) -> list[float] | None:
    """Move a message's `token_ids` into its content, and return its `logprobs`."""
    ids, logprobs = message.pop("token_ids", None), message.pop("logprobs", None)
    if ids:
        if not (isinstance(ids, list) and all(type(token) is int and 0 <= token < 2**31 for token in ids)):
            raise UserError(f"token_ids must be a list of ids, not {str(ids)[:80]}.")
        said = reply_of(message)
        reply = Reply.calling(*getattr(said, "tool_calls", ()), text=said)
        reply.token_ids = tuple(ids)
        message["content"] = [{"type": "text", "text": reply}]
    if isinstance(logprobs, dict):  # As OpenAI's API and vLLM's server return them.
        entries = logprobs.get("content") or []
        logprobs = [entry.get("logprob") if isinstance(entry, dict) else entry for entry in entries]
    if not logprobs:
        return None
    numbers = [_number("a log-prob", one) for one in logprobs] if isinstance(logprobs, list) else [math.nan]
    if not all(number <= MAX_LOGPROB for number in numbers):
        raise UserError(f"logprobs must be a list of numbers up to 0, one per token, not {str(logprobs)[:80]}.")
    if ids and len(ids) != len(numbers):
        raise UserError(f"a message has {len(ids)} token_ids, but {len(numbers)} logprobs.")
    return numbers
