# Checks the shaders with Apple's compiler, runs them in the emulator, and tries them on the runner's virtual GPU.
name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  metal:
    strategy:
      fail-fast: false
      matrix:
        # torch compiles as Metal 3.1 on macOS 14, as 3.2 on macOS 15 and as 4.0 on macOS 26.
        include:
          - { runner: macos-15, standards: metal3.1 metal3.2 }
          - { runner: macos-26, standards: metal4.0 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      - name: Write out every instantiation of every shader
        run: ./run python -m lowbit.metal_kernels.export build/shaders

      # Since Xcode 26 the compiler is a separate download.
      - name: Compile them with Apple's compiler, without fast math as torch does
        run: |
          xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
          for standard in ${{ matrix.standards }}; do
            for shader in build/shaders/*.metal; do
              xcrun -sdk macosx metal -std=$standard -fno-fast-math -Wall "$shader" -o "${shader%.metal}.metallib"
            done
          done

      - name: Run them in the emulator
        run: ./run pytest tests/metal_kernels

      # Not yet required, since torch has had allocation failures on virtual GPUs.
      - name: Run the conformance suite on the GPU
        continue-on-error: true
        timeout-minutes: 20
        run: |
          ./run python -c "import torch; assert torch.backends.mps.is_available(), 'The runner has no GPU for torch.'"
          ./run lowbit conform --backend metal --jobs 1 --json build/conformance.json

      - uses: actions/upload-artifact@v4
        with:
          name: conformance-${{ matrix.runner }}
          path: |
            build/conformance.json
            failures
