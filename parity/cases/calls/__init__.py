"""Lists of calls in the notation of PaddleAPITest, and the samples that stand for them."""
