"""GradientReducer, which calls the caller's loss function. The sums are made in C++."""
