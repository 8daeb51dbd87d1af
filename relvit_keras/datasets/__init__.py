"""The papers' benchmarks, each with its reader and its scorer. This needs no backend."""
