# Builds the wheels for a version's tag, tries them, and keeps them with the workflow's run. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      matrix:
        include:
          - {kind: cpu, runner: ubuntu-24.04, extra: ""}
          - {kind: cpu, runner: ubuntu-24.04-arm, extra: ""}
          - {kind: cuda, runner: ubuntu-24.04, extra: "[cuda]"}
    runs-on: ${{ matrix.runner }}
    # Its glibc is 2.28, so the wheels also run on clusters with an older system.
    container: almalinux:8
    steps:
      - name: Install the compilers and Python
        run: |
          dnf install -y bzip2 gcc-toolset-13-gcc-c++ git make python3.11 python3.11-pip tar which
          alternatives --set python3 /usr/bin/python3.11
          echo /opt/rh/gcc-toolset-13/root/usr/bin >> "$GITHUB_PATH"
      - uses: actions/checkout@v5
      - uses: dtolnay/rust-toolchain@stable
      - if: matrix.kind == 'cuda'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Build the wheel
        env:
          KIND: ${{ matrix.kind }}
        run: .ci/wheels "$KIND"
      - name: Install it and train
        env:
          EXTRA: ${{ matrix.extra }}
        run: tests/tools/try_wheel "$(echo dist/*.whl)$EXTRA"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.kind }}-${{ matrix.runner }}
          path: dist/*.whl
