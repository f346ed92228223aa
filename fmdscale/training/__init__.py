"""Learning networks and priors from a user's images."""
