"""Getting admitted requests' texts into the cache with the least work."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from rtkernels.generation.engine.request import KeptPast, Past, Request
from rtkernels.generation.engine.runner import CHUNK, Runner
from rtkernels.generation.state.memory import PAGE_SIZE
from rtkernels.generation.state.passes import OPENING_CHUNK, SHORT_CHUNK

_LEAST_GROUP, _GROUP_TOKENS = 8, 4096
"""Short prompts share a pass of up to so many tokens. It has no graph, so fewer than these are quicker one by one."""


class Prefiller:
    """What a request's past holds isn't prefilled, and of equal prompts, or *twins*, only the first is."""

    def __init__(self, runner: Runner, requests: Sequence[Request], taught: int) -> None:
        self.runner, self.batch, self.cache, self.taught = runner, runner.batch, runner.cache, taught
        families: dict[object, list[Request]] = defaultdict(list)
        shares = hasattr(self.batch.drafter, "copy_page") or not hasattr(self.batch.drafter, "reserve")
        for one in requests:
            kin = (one.shift, one.token_type, one.prompt_length, *one.text) if shares and not one.past else one
            families[kin].append(one)
        ordered = sorted(families.values(), key=lambda twins: -len(twins[0].text))
        self.order = [request for twins in ordered for request in twins]
        """To admit them in: like lengths share a pass, and twins follow their first."""
        self._twins = {twins[0]: twins[1:] for twins in ordered if twins[1:]}
        self._last_twins = {twins[-1] for twins in self._twins.values()}
        self._inherited: dict[Request, KeptPast] = {}

    def prefill(self, requests: Mapping[int, Request]) -> dict[int, Tensor]:
        """The logits [1, 1, V] of each row's last token."""
        later = {twin for request in requests.values() for twin in self._twins.get(request, ())}
        logits: dict[int, Tensor] = {}
        for turn in (False, True):
            logits |= self._prefill({row: one for row, one in requests.items() if (one in later) == turn})
        return logits

    def _prefill(self, requests: Mapping[int, Request]) -> dict[int, Tensor]:
        logits, spans = {}, {}
        for row, request in requests.items():
            past = self._load_past(row, request)
            if span := range(past.length if past else 0, len(request.text)):
                spans[row] = span
            else:
                assert past is not None and past.logits is not None
                logits[row] = past.logits
        for rows in self._groups(spans, requests):
            in_bulk = len(longest := spans[rows[0]])
            if self.batch.target.exact and len(rows) == 1:  # what was decoded must get the same bits again
                in_bulk = len(range(longest.start, requests[rows[0]].prompt_length))
            last_logits = self.runner.prefill(rows, [spans[row] for row in rows], self.taught, in_bulk)
            for row, its_logits in zip(rows, last_logits.split(1), strict=True):
                logits[row] = its_logits
                self._bequeath(row, requests[row], its_logits)
                self.cache.hold(row, spans[row][-1], spans[row].stop)  # a window's earlier pages can serve the next
        return logits

    def _load_past(self, row: int, request: Request) -> Past | None:
        if inherited := self._inherited.pop(request, None):
            inherited.load(self.cache, row)
            self._copy_drafters_page(row, inherited)
            if request in self._last_twins:
                self.cache.drop(inherited.kept)
            return inherited
        if request.past:
            if self.batch.layers and not isinstance(request.past, KeptPast):  # the drafter has to see those tokens
                self.runner.prefill([row], [range(request.past.length)], 0, request.past.length)
            request.past.load(self.cache, row)
        return request.past

    def _bequeath(self, row: int, request: Request, logits: Tensor) -> None:
        if twins := self._twins.pop(request, None):
            self._inherited |= dict.fromkeys(twins, KeptPast(self.cache.keep(row), len(request.text), logits))

    def _copy_drafters_page(self, row: int, past: KeptPast) -> None:
        """A twin has its own copy of the page that the text ends in."""
        if past.length % PAGE_SIZE and hasattr(self.batch.drafter, "copy_page"):
            self.runner.publish()
            original, copy = past.kept[None], self.cache.pools[None].held(row)
            self.batch.drafter.copy_page(original.pages[past.length // PAGE_SIZE], copy.pages[-1])

    def _groups(self, spans: Mapping[int, range], requests: Mapping[int, Request]) -> Iterator[list[int]]:
        """The rows of each pass. No row is more than half padding. A pass leaves enough for the next, if it can."""
        rows = sorted(spans, key=lambda row: -len(spans[row]))
        kinds = {row: self._kind(spans[row], requests[row]) for row in rows}
        least = _LEAST_GROUP if self.batch.target.captures_prompts else 1
        while rows:
            count, kind = max(len(spans[rows[0]]), 32), kinds[rows[0]]
            alike = [
                row
                for row in rows[: 1 if kind is None else None]
                if count <= 2 * max(len(spans[row]), 32) and kinds[row] == kind
            ]
            most, spare = max(_GROUP_TOKENS // count, 1), len(alike) - least
            group = alike[: spare if least <= spare < most < len(alike) else most]
            yield (group := group if len(group) >= least else rows[:1])
            rows = [row for row in rows if row not in group]

    def _kind(self, span: range, request: Request) -> object:
        """Spans of one kind can share a pass, and where the model is exact get the bits that each gets alone.

        A kind is only compared with others. None is for a span that needs a pass to itself.
        """
        target = self.batch.target
        opens = target.exact and target.mixes_starts and span.start == 0
        most = OPENING_CHUNK if opens else SHORT_CHUNK if target.exact else CHUNK
        if len(span) > most or (opens and span.stop > request.prompt_length):
            return None
        return opens if target.mixes_starts else span.start
