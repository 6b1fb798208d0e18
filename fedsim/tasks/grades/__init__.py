"""Classes in a declared order, where a near miss is better than a far one."""
