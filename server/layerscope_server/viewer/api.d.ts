// The JSON of the API, for `tsc`. docs/viewer.md describes it.

type Query = Record<string, string | number | null | undefined>;

interface Paged<Row> {
  rows: Row[];
  total: number;
  next: number | null;
}

interface Listed {
  id: string;
  state: string;
  paused: boolean;
  started: string | null;
  process: string;
  pid: number;
  software: string;
  host: string | null;
  tags: Record<string, string>;
  inferences: number | null;
  spans: number | null;
  rate: number | null;
  loss: string | null;
  network_names?: string[];
}
interface Recordings extends Paged<Listed> {
  damaged: number;
  live: number;
  uncounted: number;
}
interface Network {
  id: string;
  name: string;
  inferences: number;
}
interface About extends Listed {
  attributes: boolean;
  /** Whether any layers have only mean times. */
  averages: boolean;
  warmup_unit: string;
  spans: number;
  origin: string;
  length_ns: number;
  networks: Network[];
  exports: string[];
  recordings: number;
  conditions: string[];
  percentiles: string;
}

interface Times {
  count: number;
  total_ns: number;
  self_ns: number;
  min_ns: number;
  mean_ns: number;
  p50_ns: number;
  p95_ns: number;
  p99_ns: number;
  max_ns: number;
  failed: number;
}
interface Layer extends Times {
  id: string;
  name: string;
  share: number | null;
  backend: string | null;
  op: string | null;
  shapes: string | null;
  parent: string | null;
  inputs: string[];
  order: number | null;
  first_ns: number;
  device_ns: number;
  device_time: boolean;
  kernel: boolean;
}
/** A layer, a group of layers, or time that is in no layer. */
type Ranked = Pick<Layer, "name" | "self_ns" | "share"> & Partial<Layer> & { members?: number };
/** A node of the tree, or with `members`, a block of the folded tree. */
interface TreeRow {
  key: string;
  name: string;
  label: string;
  op: string | null;
  depth: number;
  layer?: string | null;
  members?: string[];
}
/** What static/tree.js makes of either. */
interface Block extends Omit<TreeRow, "layer" | "members"> {
  backend: string | null;
  parent: Block | null;
  children: Block[];
  twins: Block[];
  /** How many twins it stands for, even where they are not listed. */
  repeats: number;
  layer: Layer | null;
  total_ns: number;
  self_ns: number;
  device_ns: number;
  /** Of executions, with those inside it. */
  count: number;
  share: number;
  /** It is time in no layer. */
  isRest?: boolean;
  /** What orders and opens it, if not its time. */
  interest?: number;
  change?: Change;
  cause?: Excess;
}
interface Slices extends Paged<
  { id?: string; name?: string } & Partial<Record<"self_ns" | "device_ns" | "count", number[]>>
> {
  slices: { start_ns: number; end_ns: number; count: number; total_ns: number }[];
}
interface Counter {
  id: string;
  name: string;
  unit: string | null;
  device: string | null;
  core: number | null;
  kind: string;
  multiplier: number;
  samples: number;
  total: number;
  min: number;
  mean: number;
  max: number;
  last: number;
}
interface Finding {
  kind: string;
  text: string;
  time_ns: number;
  layers: string[];
}
interface Profile extends Paged<Ranked> {
  inferences: Times;
  /** Null unless there are inferences, and none has layer times. */
  why_no_layers: string | null;
  /** If it is there, the rows are of the average inference. */
  averages: { inferences: number | null; whole_inferences: boolean } | null;
  load_ns: number;
  findings: Finding[];
  loss: string;
  notes: string[];
  spans: Paged<Times & { name: string }>;
  counters: Paged<Counter>;
  percentiles: string;
}

interface Generation {
  requests: number;
  prompt_tokens: number;
  generated_tokens: number;
  tokens_per_second: number;
  first_token: Times;
  next_token: Times;
  total_ns: number;
  outside_ns: number;
  other_networks_ns: number;
}

interface Route extends Times {
  name: string;
  inference_ns: number;
}

interface Split extends Times {
  value: string | null;
  where: string[];
  /** An offline file can be narrowed to it. */
  held?: boolean;
}

interface Work {
  keys: { name: string; numeric: boolean }[];
  plotted: string | null;
  generation: Generation | null;
  requests: Route[];
  split: string | null;
  splits: Split[];
}

interface Found {
  network: string;
  number: number;
  duration_ns: number;
}

interface Histogram {
  low_ns: number;
  high_ns: number;
  logarithmic: boolean;
  counts: number[];
}
interface Point {
  start_ns: number;
  number: number;
  count: number;
  min_ns: number;
  p50_ns: number;
  max_ns: number;
  failed: number;
}
interface Latency {
  count: number;
  min_ns: number;
  p50_ns: number;
  p95_ns: number;
  p99_ns: number;
  max_ns: number;
  failed: number;
  points: Point[];
  histogram: Histogram;
}
interface Series {
  id: string;
  points: [time: number, min: number, mean: number, max: number][];
}
interface Sampling {
  ids: string[];
  period_ms: number | null;
  estimated: boolean;
}

interface Span {
  id: string;
  name: string;
  /** Only where layers share a name, as in `conv #2`. */
  title?: string;
  kind: string;
  start_ns: number;
  duration_ns: number;
  self_ns: number;
  network?: string;
  number?: number;
  task?: string;
  failed?: number;
}
interface Track {
  thread: string;
  device: boolean;
  spans: (Span & { lane: number })[];
  not_drawn: number;
  busy: number[];
}
interface Timeline {
  start_ns: number;
  end_ns: number;
  tracks: Track[];
  more_tracks: number;
}
interface Inference {
  attributes: [string, string][];
  number: number;
  start_ns: number;
  duration_ns: number;
  failed: number;
  layered: boolean;
  timeline: Timeline;
}

interface Excess {
  time_ns: number;
  usual_ns: number;
  excess_ns: number;
  share: number;
}
interface Cause extends Excess {
  kind: string;
  title: string;
}
interface BlockCause extends Excess {
  key: string;
  name: string;
  label: string;
  depth: number;
  twins: number;
}
interface Explanation {
  lines: string[];
  usual_ns: number | null;
  causes: Cause[];
  has_main_cause: boolean;
  tree: BlockCause[];
  shifts: { number: number; text: string }[];
  loss: string;
  notes: string[];
}

interface Change {
  network: string;
  name: string;
  title: string;
  op: string | null;
  share: number;
  verdict: string;
  device_time?: boolean;
  base_ns: number | null;
  new_ns: number | null;
  base_backend?: string | null;
  new_backend?: string | null;
  base_count?: number;
  new_count?: number;
  change_percent?: number | null;
  low_percent?: number | null;
  high_percent?: number | null;
  kind?: string;
  regressed?: boolean;
  suspect?: boolean;
  /** Of a layer that was renamed. */
  base_name?: string | null;
  is_shared_block?: boolean;
  /** Of a layer that was added or removed: the row of kind `replaced` that it is part of. */
  compared_in?: string | null;
  /** These two are a block's. */
  depth?: number;
  twins?: number;
}
interface Diff extends Paged<Change> {
  summary: string;
  confidence: number;
  inferences: Change[];
  loss: string;
  notes: string[];
}
interface ChangeRow extends Change {
  list: "changed" | "tree" | "layers";
  key: string;
}
interface Side {
  ids: string[];
  by_terms: boolean;
  process: string;
}
interface NetworkDiff {
  name: string;
  base_name: string;
  split: string | null;
  base_runs: number;
  new_runs: number;
  disturbed_runs: number;
  between_runs: boolean;
  means: string | null;
  relative: boolean;
  on_cpu: boolean;
  work_change: string | null;
  equal_work: boolean;
  inference: Change;
  edits: Change | null;
  token: Change | null;
  remarks: string[];
  no_layer: Change | null;
  outlook: Record<`${"seen" | "rerun"}_${"low" | "high"}_percent` | "slower_share", number> | null;
}
interface Comparison extends Paged<ChangeRow>, Pick<Diff, "summary" | "confidence" | "loss" | "notes"> {
  base: Side;
  new: Side;
  outcome: "passed" | "failed" | "undecided" | null;
  paired: boolean;
  warmup: number | null;
  method: string;
  networks: NetworkDiff[];
  /** The place of the network that the rows are of. */
  part: number | null;
}

/** What an offline report holds in place of a server. */
interface Embedded {
  recordings: Listed[];
  answers: Record<string, unknown>;
  by: string;
  warmup: number;
  samples: Record<string, number[]>;
}

interface Rate {
  name: string;
  layers: string[];
  time_ns: number;
  flops: number;
  bytes: number | null;
  estimated: boolean;
  limit_ns: number | null;
  saving_ns: number | null;
  bound: string | null;
}

interface Efficiency {
  total: Rate;
  roofs: [dtype: string, flops_per_second: number][];
  bytes_per_second: number | null;
  blocks: Paged<Rate>;
  dots: Paged<Rate>;
}

interface Holding {
  name: string;
  op: string | null;
  layers: string[];
  parameters: number | null;
  weight_bytes: number | null;
  activation_bytes: number | null;
}

interface Costs {
  parts: { title: string; lines: string[]; efficiency: Efficiency | null }[];
  memory: { lines: string[]; blocks: Paged<Holding> };
}
