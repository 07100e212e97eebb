"""What a plan costs: parameters, MACs or latency."""
