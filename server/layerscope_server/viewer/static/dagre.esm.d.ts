// What the viewer uses of dagre, for `tsc`.

export class Graph {
  setGraph(options: object): this;
  graph(): { width: number; height: number };
  setNode(name: string, size: { width: number; height: number }): this;
  node(name: string): { x: number; y: number };
  setEdge(from: string, to: string, options: object): this;
  edge(from: string, to: string): { points: { x: number; y: number }[] };
}
export function layout(graph: Graph): void;
