# GitHub's Macs have no GPU that these shaders can use, so this checks Apple's compiler and the emulator, not MPS.
name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  metal:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      - name: Write out every instantiation of every shader
        run: ./run python -m lowbit.metal_kernels.export build/shaders

      # torch compiles as Metal 3.1 on macOS 14 and as 3.2 on macOS 15, without fast math.
      - name: Compile them with Apple's compiler
        run: |
          for standard in metal3.1 metal3.2; do
            for shader in build/shaders/*.metal; do
              xcrun -sdk macosx metal -std=$standard -fno-fast-math -Wall "$shader" -o "${shader%.metal}.metallib"
            done
          done

      - name: Run them in the emulator
        run: ./run pytest tests/metal_kernels
