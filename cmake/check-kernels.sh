#!/bin/sh
# Runs nvcc, and reads the report of `ptxas --verbose`. ptxas has no flag that fails on a serialised
# wgmma, nor one that fails on spills for Hopper alone, where the kernels are tuned.
# Usage: check-kernels.sh fail|warn COMMAND...
on_slow_kernel=$1
shift
report=$("$@" 2>&1)
status=$?

printf '%s' "$report" | awk -v on_slow_kernel="$on_slow_kernel" '
  /Compiling entry function/ { kernel = $7; tuned = /for .sm_90/ }
  /wgmma.* serialized|setmaxnreg. ignored/ { slow = 1; print; next }
  /bytes spill stores/ {
    if (tuned && $5 > 0) { slow = 1; print "ptxas spills " $5 " bytes in " kernel }
    next
  }
  !/^ptxas info/ { print }
  END {
    if (!slow) exit 0
    print "skiptile: this nvcc makes the kernels above slow on Hopper."
    if (on_slow_kernel == "warn") exit 0
    print "Use another CUDA version, or accept that: CMAKE_ARGS=-DSKIPTILE_ALLOW_SLOW_KERNELS=ON"
    exit 1
  }' >&2 || exit 1
exit $status
