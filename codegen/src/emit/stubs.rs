//! One end's stub, handler trait and dispatcher.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};

use super::docs::Docs;
use super::{ident, methods};
use crate::model::{CAPABILITIES, Contract, Direction};
use crate::names;

/// Nothing, if the contract has no capabilities.
pub(super) fn capability_gate(contract: &Contract) -> TokenStream {
    if !contract.types.contains_key(CAPABILITIES) {
        return quote!();
    }
    let capabilities = ident(CAPABILITIES);
    quote! {
        impl MethodInfo {
            /// Checks that an executor which has declared `declared` takes part in this method.
            ///
            /// # Errors
            /// -32012, with the capability that is missing.
            pub fn check_capability(&self, declared: &super::types::#capabilities) -> Result<(), Refusal> {
                match self.capability {
                    Some(needed) if !needed.is_granted_by(declared) => Err(Refusal::undeclared(needed)),
                    _ => Ok(()),
                }
            }
        }
    }
}

pub(super) fn end(contract: &Contract, results: &[TokenStream], way: Direction) -> TokenStream {
    let (end, an_end) = match way {
        Direction::ToExecutor => ("Executor", "an executor"),
        _ => ("Harness", "a harness"),
    };
    let stub = format_ident!("{end}Stub");
    let handler = format_ident!("{end}Handler");
    let dispatch = format_ident!("dispatch_to_{}", end.to_lowercase());
    let unserved = format_ident!("unserved_by_{}", end.to_lowercase());

    let served_by = format_ident!("served_by_{}", end.to_lowercase());

    let [mut calls, mut defaults, mut arms, mut probes] = [(); 4].map(|()| Vec::new());
    let served = contract
        .methods
        .iter()
        .zip(results)
        .filter(|((_, method), _)| method.direction.includes(way));
    for ((name, method), result) in served {
        let marker = ident(&method.rust);
        let params = ident(&method.params);
        let call = names::snake(&method.rust);
        let handle = format_ident!("handle_{}", names::stem(&call));
        let call = ident(&call);
        let call_docs = methods::docs(name, method)
            .and("# Errors\nThose of the transport, whose cancel safety this shares.");
        calls.push(quote! {
            #call_docs
            pub fn #call(&self, params: super::types::#params) -> impl Future<Output = Result<#result, T::Error>> + Send {
                self.0.call::<methods::#marker>(params)
            }
        });
        let handle_docs =
            methods::docs(name, method).and("# Errors\nThe default refuses the call.");
        defaults.push(quote! {
            #handle_docs
            fn #handle(&self, params: super::types::#params) -> impl Future<Output = Result<#result, Self::Error>> + Send {
                drop(params);
                Unserved::<#result, Self::Error>(Refusal::#unserved(#name), PhantomData)
            }
        });
        probes.push(quote!(if_overridden::<methods::#marker, H, _, _>(H::#handle)));
        arms.push(quote! {
            #name => Ok(encode::<methods::#marker>(&handler.#handle(decode::<methods::#marker>(params)?).await?)?)
        });
    }

    let stub_docs = Docs::of("", &format!("Calls to {an_end}, over a transport."));
    let handler_docs = Docs::of(
        "",
        &format!("What {an_end} serves. Every method has a default, so a new one breaks nobody."),
    );
    quote! {
        #stub_docs
        #[derive(Clone, Debug)]
        pub struct #stub<T>(
            /// The transport.
            pub T,
        );

        impl<T: Transport> #stub<T> {
            #(#calls)*
        }

        #handler_docs
        pub trait #handler: Sync {
            /// What a failed call gives.
            type Error: From<Refusal> + Send;

            #(#defaults)*
        }

        /// The methods for which `H` does not keep the default.
        #[must_use]
        pub fn #served_by<H: #handler + 'static>() -> Vec<&'static MethodInfo> {
            let all: &[Option<&'static MethodInfo>] = &[#(#probes),*];
            all.iter().flatten().copied().collect()
        }

        /// Hands the JSON text `params` to the handler's method, and gives the result as JSON text,
        /// or `None` for a notification. Dropping the future drops the handler's.
        ///
        /// # Errors
        /// The handler's error, or a [`Refusal`] of an unknown method or of bad params.
        pub async fn #dispatch<H: #handler>(handler: &H, method: &str, params: &str) -> Result<Option<String>, H::Error> {
            match method {
                #(#arms,)*
                _ => Err(Refusal::#unserved(method).into()),
            }
        }
    }
}
