"""What runs programs on ranks: `launch`, the benchmark and the doctor."""
