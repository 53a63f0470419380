#!/bin/sh
# Makes one virtual environment for each peer of the speed benchmark, in .peers/ at the repository root.
set -eu
cd "$(dirname "$0")/../.."

environment() {
    "${PYTHON:-python3}" -m venv ".peers/$1"
    # The pinned torch goes first: an open range can pull gigabytes of CUDA libraries.
    ".peers/$1/bin/pip" install --quiet -c constraints.txt torch
    ".peers/$1/bin/pip" install --quiet "$2"
}

environment pfl 'pfl==0.6.0'
environment flower 'flwr[simulation]==1.42.0'
