"""What several ranks add to a window: one gradient, one norm and one decision."""
