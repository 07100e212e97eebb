"""What a network computes and what that costs."""
