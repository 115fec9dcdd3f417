problem:
  shape:
    name: filter
    dimensions: [F, T, X]
    coefficients: [{name: Step, default: 1}]
    data-spaces:
      - {name: Taps, projection: [[[F]], [[T]]]}
      - {name: Signal, projection: [[[T], [X, Step]]]}
      - {name: Result, projection: [[[F]], [[X]]], read-write: true}
  instance: {F: 4, T: 3, X: 20, Step: 2}
mapping:
  - {target: Far, type: temporal, factors: F=1 T=1 X=2, permutation: XFT}
  - {target: Shared, type: temporal, factors: F=2 T=1 X=1, permutation: FXT}
  - {target: Shared, type: spatial, factors: F=2 T=1 X=2, permutation: FXT, split: 1}
  - {target: Near, type: temporal, factors: F=1 T=3 X=5, permutation: TXF}
  - {target: Shared, type: bypass, keep: [Signal, Result], bypass: [Taps]}
