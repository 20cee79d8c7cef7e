"""Our own CPU kernels in 16-bit and 8-bit integers, and the OpenVINO operation that calls them."""
