"""Infrastructure for compiled code: JIT compilation, threads, SIMD and separable filters."""
