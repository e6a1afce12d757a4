"""Functions planned for one set of shapes, with backward functions that are planned in the same way."""
