"""Studies that compare ways of learning to think."""
