"""The numbers of KV pages. The pages themselves belong to the stages."""
