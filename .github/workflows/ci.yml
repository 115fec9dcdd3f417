name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # The package from wheels alone, and an application that is built, installed and used, on each desktop system.
  desktop:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-latest, cmake: ""}
          - {os: ubuntu-24.04-arm, cmake: ""}
          - {os: macos-latest, cmake: ""}
          - {os: windows-latest, cmake: -T ClangCL}
          - {os: windows-latest, cmake: -G Ninja -DCMAKE_CXX_COMPILER=g++}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install from wheels
        run: |
          python -m pip wheel --no-deps --wheel-dir dist .
          python -m pip install --only-binary :all: "$(echo dist/*.whl)[wasm]"
      - name: Run models
        run: |
          digits="examples/digits/digits.onnx --input examples/digits/samples.npz"
          tilewright targets host
          tilewright validate $digits
          tilewright validate $digits --quantize int8 --calibration examples/digits/samples.npz
          tilewright validate $digits --target wasm32
          python -c "import onnx; onnx.save(onnx.parser.parse_model('''<ir_version: 10, opset_import: [\"\": 21]>
              product (float[384, 384] x) => (float[384, 384] y) { y = MatMul(x, x) }'''), 'product.onnx')"
          tilewright validate product.onnx --threads 2
      - name: Build a model with threads as a shared library
        run: |
          tilewright compile product.onnx --threads 2 -o product
          cmake -S product -B build/product ${{ matrix.cmake }} -DBUILD_SHARED_LIBS=ON
          cmake --build build/product --config Release
          $(find build/product -type f \( -name product_example -o -name product_example.exe \))
      - name: Build, install and use an application
        run: |
          cmake -S examples/two_models -B build/reader ${{ matrix.cmake }} -DCMAKE_BUILD_TYPE=Release \
            -DTilewright_DIR="$(tilewright --cmake-dir | tr -d '\r')"
          cmake --build build/reader --config Release
          cmake --install build/reader --config Release --prefix installed
          installed/bin/read_digit | grep '^1,'
          cmake -S examples/two_models/user -B build/user ${{ matrix.cmake }} -DCMAKE_BUILD_TYPE=Release \
            -DCMAKE_PREFIX_PATH="$PWD/installed"
          cmake --build build/user --config Release
          $(find build/user -type f \( -name user -o -name user.exe \)) | grep '^1,'

  # The tests of shipping, with Wine and QEMU. `.ci/run` runs every test, and also needs the outside data.
  linux:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 30
    steps:
      - run: >
          apt-get update -qq && apt-get install -y -qq --no-install-recommends ca-certificates git make python3-venv
          g++ clang llvm cmake ninja-build qemu-user g++-mingw-w64-x86-64-win32 wine wine64
      - uses: actions/checkout@v4
      - run: make lint wheels
      - run: make test-tools ARGS="tests/project/test_several_targets.py tests/project/test_package.py tests/project/test_other_systems.py"
