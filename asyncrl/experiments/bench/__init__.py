"""`asyncrl bench`: measuring frames per second and finding the bottleneck."""
