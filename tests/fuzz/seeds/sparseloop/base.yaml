shape_ignore: &base
  version: 0.4
  shape:
    name: matvec
    dimensions: [I, J]
    data_spaces:
      - {name: Mat, projection: [[[I]], [[J]]]}
      - {name: Vec, projection: [[[J]]]}
      - {name: Res, projection: [[[I]]], read_write: true}
  instance:
    I: 1
    J: 16
    densities:
      Mat: {distribution: banded, band_width: 2}
      Vec: {distribution: hypergeometric, density: 0.5}
      Res: {distribution: fixed_structured, density: 0.75}
