"""How quickly a network generates tokens, from the steps of its requests."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from layerscope_protocol.attributes import GENERATE, PIPELINE, Key
from layerscope_server.query.durations import Array, times_of
from layerscope_server.query.requests import DECODE, ENCODE, PREFILL, Requests
from layerscope_server.report.model import Generation
from layerscope_server.report.routes import inference_times

KEYS = (Key.TOKENS, Key.BATCH, Key.SEQUENCES, Key.PROMPT_TOKENS, Key.NEW_TOKENS)
"""What it needs beside those of `read_requests`."""


class Generated(NamedTuple):
    """By some requests of one recording, whose last steps were of one network."""

    requests: int
    prompt_tokens: int
    generated_tokens: int
    first_tokens: Array
    next_tokens: Array
    total_ns: int
    inference_ns: int
    own_ns: int
    """In the inferences of any network, and in those of this one."""


def generated_in(requests: Requests, selected: Array) -> Iterator[tuple[int, Generated]]:
    """By the recording's own ids of networks. A request counts if all its inferences are selected."""
    work, of = requests.work, requests.nearest
    partial = np.unique(of[requests.is_top & ~selected])
    steps = np.flatnonzero((requests.phases >= ENCODE) & ~np.isin(of, partial))
    steps = steps[np.lexsort((steps, work.starts[steps], of[steps]))]
    owners = np.full(len(of), -1)
    decoding = steps[requests.phases[steps] != ENCODE]
    owners[of[decoding]] = work.networks[decoding]  # the last of each request stays
    # One call with no further step, as when a text is scored, generates nothing unless it was asked to.
    steps_of = np.bincount(of[decoding], minlength=len(of))
    generates = work.names.equals(GENERATE) | work.names.equals(PIPELINE) | (steps_of > 1)
    generates &= np.isin(np.arange(len(of)), of[requests.phases == DECODE]) | work.declared_requests
    for network in np.unique(owners[generates & (owners != -1)]).tolist():
        own = steps[(owners[of[steps]] == network) & generates[of[steps]]]
        # Another network's decoding, as a draft model's, gives no token. Its prefill does, if the owner has none.
        has_prefill = np.isin(of[own], of[own[(work.networks[own] == network) & (requests.phases[own] == PREFILL)]])
        helps = (requests.phases[own] == ENCODE) | ((requests.phases[own] == PREFILL) & ~has_prefill)
        yield network, _of_steps(requests, network, own[(work.networks[own] == network) | helps])


def _of_steps(requests: Requests, network: int, steps: Array) -> Generated:
    """`steps` are in order, request by request."""
    work, of, phases = requests.work, requests.nearest[steps], requests.phases[steps]
    tokens, context, batch, sequences = (
        work.column(key).numbers()[steps] for key in (Key.TOKENS, Key.CONTEXT, Key.BATCH, Key.SEQUENCES)
    )
    rows, ends = np.fmin(np.nan_to_num(batch, nan=1), sequences), work.starts[steps] + work.durations[steps]
    follows = np.append(False, of[1:] == of[:-1])
    # A prompt that is given in chunks yields its token after the last.
    goes_on = np.append(follows[1:] & (phases[1:] == PREFILL) & (context[1:] > context[:-1]), False)
    yields = (phases == DECODE) | ((phases == PREFILL) & ~goes_on)
    first = np.flatnonzero(yields)[np.unique(of[yields], return_index=True)[1]]
    first = first[phases[first] == PREFILL]
    # A pipeline takes its prompts one by one, so a later one's turn comes as the one before ends.
    earlier, again = np.flatnonzero(yields)[:-1], np.flatnonzero(yields)[1:]
    is_next = (of[earlier] == of[again]) & (phases[earlier] == DECODE) & (phases[again] == PREFILL)
    is_next &= work.names.equals(PIPELINE)[of[again]]
    first_tokens = np.append(ends[first] - work.starts[of[first]], (ends[again] - ends[earlier])[is_next])
    # Where steps were sampled out, the context jumps.
    has_gap = np.append(False, context[1:] > context[:-1] + tokens[:-1])
    later = np.flatnonzero(follows & (phases == DECODE) & np.append(False, yields[:-1]) & ~has_gap)
    encoded = (phases == ENCODE) & ~np.isnan(tokens)
    prompts = encoded | ((phases == PREFILL) & ~np.isin(of, of[encoded]))

    places, openings = np.unique(of, return_index=True)
    has_span = ~work.is_inference[places]
    last_ends = np.maximum.reduceat(ends, openings)
    lengths = np.where(has_span, work.durations[places], last_ends - work.starts[places])
    # Where a step may give several tokens, only the request itself can say how many there were.
    own, prompt, new = np.searchsorted(places, of), *(work.column(key).numbers()[places] for key in KEYS[-2:])
    counted_prompt = np.bincount(own[prompts], np.nan_to_num(tokens * rows)[prompts], len(places))
    counted_new = np.bincount(own[yields], rows[yields], len(places))
    has_own = has_span & ~np.isnan(new)
    gaps = ends[later] - ends[later - 1]
    steps_a_token = np.where(has_own, np.minimum((counted_new - 1).clip(1) / np.fmax(new - 1, 1), 1), 1)[own[later]]
    of_own = np.where(work.networks == network, requests.nearest, -1)
    return Generated(
        requests=len(places),
        prompt_tokens=int(np.where(has_own & ~np.isnan(prompt), prompt, counted_prompt).sum()),
        generated_tokens=int(np.where(has_own, new, counted_new).sum()),
        first_tokens=first_tokens.clip(0),
        next_tokens=np.where(steps_a_token < 1, (gaps * steps_a_token).astype(np.int64), gaps).clip(0),
        total_ns=sum(lengths.tolist()),
        inference_ns=sum(inference_times(requests, requests.nearest, places, lengths).tolist()),
        own_ns=sum(inference_times(requests, of_own, places, lengths).tolist()),
    )


def add_up(found: Iterable[tuple[int, Generated]]) -> dict[int, Generation]:
    by_network = defaultdict[int, list[Generated]](list)
    for network, each in found:
        by_network[network].append(each)
    return {network: _generation(own) for network, own in by_network.items()}


def _generation(parts: list[Generated]) -> Generation:
    generated, total_ns = sum(each.generated_tokens for each in parts), sum(each.total_ns for each in parts)
    return Generation(
        requests=sum(each.requests for each in parts),
        prompt_tokens=sum(each.prompt_tokens for each in parts),
        generated_tokens=generated,
        tokens_per_second=generated * 1e9 / max(total_ns, 1),
        first_token=times_of(np.concatenate([each.first_tokens for each in parts])),
        next_token=times_of(np.concatenate([each.next_tokens for each in parts])),
        total_ns=total_ns,
        outside_ns=total_ns - sum(each.inference_ns for each in parts),
        other_networks_ns=sum(each.inference_ns - each.own_ns for each in parts),
    )
