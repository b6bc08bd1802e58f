"""A launch: one server start, warm-up, quality probe and scored round. Its server is gone when it returns."""
