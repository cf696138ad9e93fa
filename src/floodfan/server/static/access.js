// The pages of sign-in and accounts. console.js sends their forms.

document.getElementById("unencrypted")?.toggleAttribute("hidden", isSecureContext);

document.addEventListener("input", ({ target: { form } }) => {
  if (form?.id === "change-password") document.getElementById("password-changed").hidden = true;
  const repetition = form?.querySelector("[data-mismatch]");
  repetition?.setCustomValidity(repetition.value === form.elements.password.value ? "" : repetition.dataset.mismatch);
});

document.addEventListener("submitted", ({ target, detail }) => {
  if (target.id === "sign-in") location.reload();
  if (target.id === "change-password") document.getElementById("password-changed").hidden = false;
  if (detail?.token) {
    const field = document.querySelector("#new-token input");
    document.getElementById("new-token").hidden = false;
    field.value = detail.token;
    field.focus();
    field.select();
  }
});
