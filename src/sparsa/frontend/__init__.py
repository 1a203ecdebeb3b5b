"""What users call: tensors, constructors and operators."""
