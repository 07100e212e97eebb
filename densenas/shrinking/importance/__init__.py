"""What each move would add to the loss: Optimal Brain Surgeon, corrected by trial cuts."""
