{{include_text('base.yaml')}}
{% set lanes = lanes | default(2) %}
problem:
  <<<: *base
  instance: {I: {{8 * lanes}} }
architecture:
  version: 0.4
  nodes:
    - !Component
      name: Store
      class: SRAM
      attributes: {depth: "2 ** ceil(log2(200))", width: 32, datawidth: 8, metadata_storage_width: 8, metadata_datawidth: 4}
      sparse_optimizations:
        representation_format:
          data_spaces:
            - name: Mat
              rank_application_order: inner_to_outer
              ranks: [{format: UOP}, {format: B}, {format: CP, flattened_rankIDs: [[I, J]], metadata_word_bits: 3}]
            - {name: Res, ranks: [{format: RLE}]}
    - !Container {name: Lane, spatial: {meshX: {{lanes}} }, constraints: {spatial: {factors: [I=32]}}}
    - !Component
      name: Reg
      class: regfile
      attributes: {depth: 32, width: 8, datawidth: 8, read_bandwidth: 2}
    - !Component {name: Unit, class: intmac, sparse_optimizations: {compute_optimization: [{type: gating}]}}
sparse_optimizations:
  targets:
{% for level in ['Store', 'Reg'] %}
    - name: {{level}}
      action_optimization: [{type: skipping, options: [{target: Vec, condition_on: [Mat]}]}]
{% endfor %}
mapping:
  - {target: Store, type: temporal, factors: I=4 J=4, permutation: IJ}
  - {target: Lane, type: spatial, factors: I=2, no_link_transfer: [Res]}
  - {target: Reg, type: temporal, factors: I=2 J=4}
ERT:
  tables:
    - {name: Store, actions: [{name: read, energy: 4}, {name: metadata_read, energy: 1}, {name: leak, energy: 0.1}]}
    - {name: Reg, actions: [{name: read, energy: 1}, {name: decompression_count, energy: 0.5}]}
    - {name: Unit, actions: [{name: compute, energy: 2}, {name: mac_gated, energy: 0.5}]}
ART: {tables: [{name: "chip.Reg[1..2]", area: 100}]}
