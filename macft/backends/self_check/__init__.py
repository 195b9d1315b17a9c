"""The self-check: at a device's first use, each kernel runs forward and backward on small inputs beside a reference."""
