"""`finis audit`: what would hang or leak if it were deleted today. It only reads."""
