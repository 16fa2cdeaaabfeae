//! A marker type for each value of a params discriminator, which ties that value to its type.

use proc_macro2::TokenStream;
use quote::quote;

use super::docs::Docs;
use super::ident;
use super::shapes::rust_type;
use crate::model::{Choice, Contract, Kind};
use crate::names;

/// `None` if the contract has no discriminator.
pub(super) fn markers(contract: &Contract) -> Option<TokenStream> {
    let chosen = contract.types.values().filter_map(|def| match &def.kind {
        Kind::Union(union) => match &union.choice {
            Choice::Sibling { owner, by, .. } => Some((owner, by, union)),
            _ => None,
        },
        _ => None,
    });
    let chosen: Vec<_> = chosen.collect();
    let wanted: Vec<_> =
        chosen.iter().map(|(owner, ..)| (names::snake(owner), owner.as_str())).collect();
    let modules =
        chosen.iter().zip(names::distinct(&wanted)).map(|((owner, by, union), module)| {
            let docs = Docs::of("", &format!("The values of `{by}` in `{owner}`."));
            let owner = ident(owner);
            let module = ident(&module);
            let types = quote!(super::super::types);
            let markers = union.variants.iter().map(|(name, variant)| {
                let tag = variant.wire(name);
                let value = rust_type(&variant.shape, &types);
                let docs = Docs::of("", &format!("Where `{by}` is `{tag}`."))
                    .deprecated(&variant.deprecated);
                let name = ident(name);
                quote! {
                    #docs
                    #[derive(Clone, Copy, Debug)]
                    #[non_exhaustive]
                    pub struct #name {}

                    impl super::Case<#types::#owner> for #name {
                        const TAG: &'static str = #tag;
                        type Value = #value;
                    }
                }
            });
            quote!(#docs pub mod #module { #(#markers)* })
        });
    (!chosen.is_empty()).then(|| {
        quote! {
            //! Where one param chooses the type of another: a marker type for each of its values.

            /// A value of the param that chooses, in the params `P`. Implement it for a value that
            /// the contract does not list.
            pub trait Case<P>: 'static {
                /// The value on the wire.
                const TAG: &'static str;
                /// The type that it chooses.
                type Value: serde::Serialize + serde::de::DeserializeOwned + Send + 'static;
            }

            #(#modules)*
        }
    })
}
