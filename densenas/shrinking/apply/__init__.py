"""From a plan to a network: masks, surgery, and the check of one against the other."""
