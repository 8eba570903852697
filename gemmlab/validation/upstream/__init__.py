"""Cases from other projects' test suites, re-created with their shapes, inputs and tolerances."""
