"""Finds a part's seam: what changes when its spans are seen together with their relatives in earlier parts."""

import bisect
from collections.abc import Collection, Sequence

from layerscope_server.query.database import Database
from layerscope_server.query.definitions import Definitions
from layerscope_server.query.durations import Durations
from layerscope_server.query.engine import Extent
from layerscope_server.query.layer_summary import Border, Seam
from layerscope_server.query.tally import Tally
from layerscope_server.query.tallying import tally_selected
from layerscope_server.query.views import INFERENCE, LOOSE, define_views

_IDS = "SELECT coalesce(min(id), 0), coalesce(max(id), -1) FROM stored_spans"
_INFERENCES = f"""
    SELECT network, count(*), min(start_ns), max(start_ns) FROM stored_spans WHERE kind = {INFERENCE} GROUP BY network
"""
_ABSENT = """
    WITH named AS MATERIALIZED (SELECT parent AS id FROM stored_spans UNION SELECT inference FROM stored_spans)
    SELECT id FROM named WHERE id != -1 EXCEPT SELECT id FROM stored_spans SEMI JOIN named USING (id) ORDER BY id
"""
_LOOK_UP = "SELECT r, id, inference, parent, network FROM nearby SEMI JOIN relatives USING (id)"
# More spans than are needed do no harm: whatever lies on one side of the seam cancels out.
_CROSSING = f"""
    FROM nearby WHERE ({LOOSE}) OR id IN (FROM relatives) OR inference IN (FROM relatives) OR parent IN (FROM relatives)
"""
_EARLIER, _OWN, _BOTH = range(3)
_THREE_WAYS = f"FROM crossing UNION ALL SELECT * REPLACE ({_BOTH}::BIGINT AS r) FROM crossing"


def border_of(database: Database, extent: Extent) -> Border:
    """Needs the extent's `stored_spans`."""
    [(lowest, highest)] = database.tuples(_IDS)
    absent = [id_ for (id_,) in database.tuples(_ABSENT)]
    return Border(extent.start, extent.end, lowest, highest, absent, extent.start, database.tuples(_INFERENCES))


def find_seam(
    database: Database, extent: Extent, definitions: Definitions, own: Border, earlier: Sequence[Border]
) -> Seam | None:
    """None if no span of the extent is related to one before it. This redefines the views."""
    relatives, holders = _relatives(database, extent, own, earlier)
    touched = [each for each in earlier if each.start in holders or not relatives.isdisjoint(each.absent)]
    if not touched:
        return None
    # The relatives of those parts' spans may lie further back still.
    since = max(min(each.needs_from for each in touched), earlier[0].start)
    database.read("nearby", "spans", [extent.between(since, extent.start), extent])
    database.give("relatives", ["id"], [[id_] for id_ in relatives])
    database.keep("crossing", _CROSSING)
    database.define("stored_spans", _THREE_WAYS)
    looseness = define_views(database, [definitions] * 3)
    database.define("selected", "FROM spans")
    tallies = tally_selected(database, [definitions] * 3, looseness, samples=False)
    both = tallies[_BOTH]
    both.subtract(tallies[_EARLIER])
    both.subtract(tallies[_OWN])
    correction = Tally(
        durations={
            subject: Durations(self_ns=each.self_ns) for subject, each in both.durations.items() if each.self_ns
        },
        shares=both.shares,
        firsts={network: first for network, first in both.firsts.items() if first.id in relatives},
        has_amended=looseness.amended,
    )
    return Seam(extent.start, touched[0].start, correction)


def _relatives(database: Database, extent: Extent, own: Border, earlier: Sequence[Border]) -> tuple[set[int], set[int]]:
    """The spans that the other side names, with their inferences, and the starts of the parts that hold them."""
    awaited = {id_ for each in earlier for id_ in each.absent if own.lowest_id <= id_ <= own.highest_id}
    relatives, holders = set[int](), set[int]()
    wanted, places = {*own.absent, *awaited}, _may_hold(earlier, own.absent) + [own] * bool(awaited)
    asked = set(wanted)
    while places:
        database.read("nearby", "spans", [extent.between(each.start, each.end) for each in places])
        database.give("relatives", ["id"], [[id_] for id_ in wanted])
        named = set()
        for r, id_, inference, parent, network in database.tuples(_LOOK_UP):
            relatives.add(id_)
            holders.add(places[r].start)
            named |= {inference, parent} if network == -1 else {inference}  # a late span has only its parent to go by
        wanted = named - asked - {-1}
        asked |= wanted
        places = _may_hold([*earlier, own], wanted)
    return relatives, holders


def _may_hold(borders: Sequence[Border], ids: Collection[int]) -> list[Border]:
    ordered = sorted(ids)
    return [b for b in borders if bisect.bisect_left(ordered, b.lowest_id) < bisect.bisect_right(ordered, b.highest_id)]
