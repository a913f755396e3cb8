"""The models, with their own priors and as their users write them. Labels count from 0."""
